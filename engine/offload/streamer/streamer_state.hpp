#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include <towline/common/process.hpp>
#include <towline/engine/model/model_guard.hpp>
#include <towline/engine/offload/schedule/host_edit_tracker.hpp>
#include <towline/engine/offload/streamer.hpp>

namespace towline {

/// What a Streamer shares with autograd's hooks and with its model's guard, which may outlive it.
/// The public calls are those of Streamer.
class StreamerState : public std::enable_shared_from_this<StreamerState> {
 public:
  // streamer.cpp starts and ends the streaming, and answers questions about it.
  StreamerState(const ModelState& model, const OffloadOptions& options);
  const std::vector<std::string>& names() const { return names_; }
  ModelGuard& guard() const { return *guard_; }
  bool is_inherited() const { return process_.inherited(); }
  void use_weights(size_t block, const std::function<void(PlacedWeights&)>& use);
  Streamer::Stats stats() const;
  std::string trace() const;
  Status detach(bool restore);
  Status drop();

  // streamer_blocks.cpp keeps track of who is in which block, forward or backward.
  void enter(size_t block);
  void leave(size_t block, at::TensorList outputs);

  // streamer_updates.cpp changes the source.
  void update(const std::shared_ptr<const Source>& source);
  void update(std::function<Streamer::Update()> prepare);
  std::shared_ptr<const Source> source() const;
  std::optional<uint64_t> version() const;

 private:
  /// A backward pass, which lasts while `alive` does.
  struct BackwardPass {
    int number = -1;
    std::weak_ptr<void> alive;
  };

  struct RunningBlock {
    size_t block;
    std::thread::id thread;
    std::optional<BackwardPass> backward;
    uint64_t first_node = 0;
  };

  /// The lock, for a call that waits. A wait runs the program's signal handlers and deferred work,
  /// which may call in.
  class NonReentrantLock {
   public:
    explicit NonReentrantLock(StreamerState& state)
        : lock_(state.mutex_), taken_(state.is_waiting_) {
      if (std::exchange(taken_, true)) {
        throw InvalidArgumentError("this thread is already waiting in the streamer");
      }
    }
    ~NonReentrantLock() { taken_ = false; }

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    bool& taken_;
  };

  /// Carries the error of deferred work past those who would put it down to a block.
  struct DeferredWorkError {
    std::exception_ptr error;
  };

  template <class Body>
  void name_block_in_errors(size_t block, const Body& body) {
    try {
      body();
    } catch (const DeferredWorkError& failed) {
      std::rethrow_exception(failed.error);
    } catch (const Error&) {
      Status::current().within("cannot load the block ", quote(names_[block])).check();
    }
  }

  void check_process() const;
  /// Blocks in host memory are changed by a reloader, whose guard keeps the passes out.
  void check_whole() const;
  void check_attached() const;
  void check_block(size_t block) const;
  Status stop();

  bool run_deferred_work(WorkQueue& queue);
  /// `call`, for autograd to make at any later time. It does nothing once the streaming has ended.
  std::function<void()> for_autograd(std::function<void(StreamerState&)> call);
  /// Sees that `block` is the one that is running.
  RunningBlock& ensure_running(size_t block);
  void load(BlockRun run);
  /// Sees that the last block of this backward pass is left when the pass ends.
  void watch_backward(int number);
  /// Whether a block is running, other than for a backward pass that has failed.
  bool is_in_use() const;
  /// Leaves whichever block is running, unless another thread still needs it.
  Status finish_previous_block();
  Status finish_block();
  Status write_back_edit(size_t block, const std::string& name);

  bool has_update_waiting() const;
  void check_no_update_since(uint64_t updates) const;
  /// Leaves `next_` for the guard to have made, once no request is open.
  void defer_update();
  void make_update();
  /// Makes `next_` once the streaming has stopped, and returns what went amiss.
  Status make_last_update();
  /// An update that cannot be prepared is given up, unless it is needed to mend an earlier failure.
  Streamer::Update prepare_update();
  void begin_update(const Streamer::Update& next);
  void note_whole() const;

  const std::vector<std::string> names_;
  const std::function<void(const std::function<void()>&)> around_backward_;
  const std::shared_ptr<ModelGuard> guard_;
  const ProcessMark process_;
  mutable std::recursive_mutex mutex_;
  bool is_waiting_ = false;
  std::unique_ptr<PlacedWeights> weights_;
  /// Null once the streaming has ended.
  std::unique_ptr<SlotRing> ring_;
  /// Only while blocks are streamed from their homes in host memory.
  std::optional<HostEditTracker> host_edits_;
  std::optional<RunningBlock> running_;
  bool warned_of_replacement_ = false;

  /// The latest.
  BackwardPass backward_;
  std::function<bool()> idle_work_;
  /// The thread that is running deferred work for the streamer. It can be read without the lock.
  std::atomic<std::thread::id> worker_;

  /// Prepares the update that is waiting or has failed part-way, if there is one.
  std::function<Streamer::Update()> next_;
  /// How many updates have begun: by now, and by the latest forward pass.
  uint64_t updates_ = 0;
  uint64_t updates_at_forward_ = 0;
  /// The thread that last ran a block forward.
  std::thread::id runner_ = std::this_thread::get_id();

  Streamer::Stats last_stats_;
  Timeline last_timeline_{0};
};

}  // namespace towline
