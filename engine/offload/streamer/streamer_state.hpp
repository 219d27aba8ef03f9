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

/// The implementation of Streamer, which tracks the running block and makes updates.
///
/// Streamer forwards its calls here, on the user's threads. Autograd's hooks call in on the threads
/// of a backward pass, and the ModelGuard makes a deferred update on the thread that opens the next
/// request. The hooks and the guard may outlive the Streamer, so they hold weak pointers.
///
/// `mutex_` is what other comments call the streamer's lock. It guards this object, and the
/// PlacedWeights and SlotRing that it owns.
class StreamerState : public std::enable_shared_from_this<StreamerState> {
 public:
  // The functions in streamer.cpp start and end the streaming, and report on it.
  StreamerState(const ModelState& model, const OffloadOptions& options);
  const std::vector<std::string>& names() const { return names_; }
  ModelGuard& guard() const { return *guard_; }
  bool is_inherited() const { return process_.inherited(); }
  /// Calls `use` under the streamer's lock, once it is known that `block` can be read.
  void use_weights(size_t block, const std::function<void(PlacedWeights&)>& use);
  Streamer::Stats stats() const;
  std::string trace() const;
  Status detach(bool restore);
  /// Ends the streaming without copying anything back. The Streamer's destructor calls this.
  Status drop();

  // The functions in block_runs.cpp track which thread is in which block, forward or backward.
  void enter(size_t block);
  void leave(size_t block, at::TensorList outputs);

  // The functions in updates.cpp change the source.
  void update(const std::shared_ptr<const Source>& source);
  void update(std::function<Streamer::Update()> prepare);
  std::shared_ptr<const Source> source() const;
  std::optional<uint64_t> version() const;

 private:
  /// A backward pass. `alive` expires when the pass ends.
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

  /// Takes the streamer's lock for a call that may wait, and throws if this thread is already in
  /// such a call. That can happen because a wait runs the program's signal handlers and deferred
  /// work.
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

  /// Wraps an error from deferred work, so that `name_block_in_errors` does not blame a block for
  /// it.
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
  /// Throws if the blocks come from a source and the model holds parts of two versions. Blocks in
  /// host memory need no check, since a reloader changes them, and its guard keeps passes out.
  void check_whole() const;
  void check_attached() const;
  void check_block(size_t block) const;
  Status stop();

  bool run_deferred_work(WorkQueue& queue);
  /// Wraps `call` so that autograd can run it at any later time. The wrapper does nothing once the
  /// streaming has ended.
  std::function<void()> for_autograd(std::function<void(StreamerState&)> call);
  /// Makes `block` the running block, and first finishes any other block that is running.
  RunningBlock& ensure_running(size_t block);
  void load(BlockRun run);
  /// Arranges for the last block of this backward pass to be finished when the pass ends.
  void watch_backward(int number);
  /// Returns true if a block is running, unless it was left behind by a backward pass that failed.
  bool is_in_use() const;
  /// Finishes whichever block is running. Throws if another thread still needs that block.
  Status finish_previous_block();
  /// Writes back or reports any edit to the running block, unloads the block and releases its slot.
  Status finish_block();
  Status write_back_edit(size_t block, const std::string& name);

  bool has_update_waiting() const;
  void check_no_update_since(uint64_t updates) const;
  /// Asks the guard to make the update `next_` once no request is open.
  void defer_update();
  void make_update();
  /// Makes the update `next_` after the streaming has stopped, and returns any failure.
  Status make_last_update();
  /// Calls `next_` and checks its result. An update that cannot be prepared is dropped, unless it
  /// is needed to repair an earlier failure.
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
  /// The slots. This is null once the streaming has ended.
  std::unique_ptr<SlotRing> ring_;
  /// This is set only while the blocks' only values are in host memory.
  std::optional<HostEditTracker> host_edits_;
  std::optional<RunningBlock> running_;
  bool warned_of_replacement_ = false;

  /// The latest backward pass.
  BackwardPass backward_;
  /// Runs one piece of deferred work, and returns false if there was none. It is empty without a
  /// queue.
  std::function<bool()> idle_work_;
  /// The thread that is running deferred work for the streamer. This can be read without the lock.
  std::atomic<std::thread::id> worker_;

  /// Prepares the update that is waiting or has failed part-way, if there is one.
  std::function<Streamer::Update()> next_;
  /// The number of updates that have begun so far, and the number that had begun at the latest
  /// forward run.
  uint64_t updates_ = 0;
  uint64_t updates_at_forward_ = 0;
  /// The thread that last ran a block forward.
  std::thread::id runner_ = std::this_thread::get_id();

  Streamer::Stats last_stats_;
  Timeline last_timeline_{0};
};

}  // namespace towline
