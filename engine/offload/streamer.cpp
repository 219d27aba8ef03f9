#include <ATen/autocast_mode.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include <towline/common/file.hpp>
#include <towline/common/log.hpp>
#include <towline/common/process.hpp>
#include <towline/engine/model/guard_of.hpp>
#include <towline/engine/model/recorded_source.hpp>
#include <towline/engine/offload/backward.hpp>
#include <towline/engine/offload/placed_weights.hpp>
#include <towline/engine/offload/slot_ring.hpp>
#include <towline/engine/offload/streamer.hpp>
#include <towline/engine/pool/weights.hpp>

namespace towline {
namespace {

std::optional<uint64_t> version_in_pool(const Source* source) {
  if (const auto* recorded = dynamic_cast<const RecordedSource*>(source)) {
    source = recorded->base().get();
  }
  const auto* weights = dynamic_cast<const Weights*>(source);
  return weights != nullptr ? std::optional(weights->info().version) : std::nullopt;
}

}  // namespace

class Streamer::State : public std::enable_shared_from_this<State> {
 public:
  State(const ModelState& model, const OffloadOptions& options)
      : names_(options.blocks),
        around_backward_(options.around_backward),
        guard_(guard_of(model)),
        is_exposed_(names_.size(), !kSeesEveryWrite<>) {
    if (!options.source && !options.init) guard_->check_whole();
    const auto prepare = [&] {
      weights_ = std::make_unique<PlacedWeights>(model, options);
      ring_ =
          std::make_unique<SlotRing>(weights_->store(), weights_->plan().slots, weights_->device());
    };
    options.group ? options.group->run(prepare) : prepare();
    weights_->commit(options);
    keep_guard(model, guard_);
    guard_->watch(weights_->device());
    if (options.source || options.init || options.publish) note_whole();
    ring_->prefetch();
    if (options.deferred) meanwhile_ = [this, queue = options.deferred] { return work(*queue); };
  }

  const std::vector<std::string>& names() const { return names_; }
  ModelGuard& guard() const { return *guard_; }
  bool is_inherited() const { return process_.inherited(); }

  void enter(size_t block) {
    check_process();
    const Turn turn(*this);
    check_block(block);
    visit(block).first_node = next_node_number();
  }

  void leave(size_t block, at::TensorList outputs) {
    if (is_inherited()) return;
    const std::scoped_lock lock(mutex_);
    if (!running_ || running_->block != block || running_->thread != std::this_thread::get_id()) {
      return;
    }
    const Turn turn(*this);
    at::autocast::clear_cache();  // It would keep a cast copy of every block.
    if (std::ranges::any_of(outputs, &at::Tensor::requires_grad)) {
      const auto come_back = [block, updates = updates_](State& state) {
        state.check_no_update_since(updates);
        state.visit(block);
      };
      const auto move_on = [](State& state) {
        const std::optional<Running>& last = state.running_;
        if (last && last->backward && last->thread == std::this_thread::get_id()) {
          state.finish_block().check();
        }
      };
      hook_nodes(outputs, running_->first_node, to_torch(weights_->device()),
                 for_autograd(come_back), for_autograd(move_on));
    }
    // In a backward pass this was a recomputation, whose nodes are about to run.
    if (running_ && !running_->backward) finish_block().check();
  }

  void update(const std::shared_ptr<const Source>& source) {
    check_process();
    {
      const Turn turn(*this);
      check_attached();
      if (!source) throw InvalidArgumentError("there is no source to update from");
      weights_->check_successor(*source);
    }
    update([this, source] { return Update{source, [this] { weights_->reload_resident(); }}; });
  }

  void update(std::function<Update()> prepare) {
    check_process();
    {
      const Turn turn(*this);
      check_attached();
      next_ = std::move(prepare);
      defer_update();
      // A program that calls the blocks one by one may be in a pass, and only its thread can tell.
      if (runner_ != std::this_thread::get_id() || is_in_use()) return;
    }
    guard_->make_deferred_if_idle();
  }

  std::shared_ptr<const Source> source() const {
    const std::scoped_lock lock(mutex_);
    return weights_ ? weights_->source() : nullptr;
  }

  NamedTensors copy_values(size_t block, const NamedTensors& tensors) {
    const Turn turn(*this);
    check_block(block);
    check_whole();
    NamedTensors copies;
    naming(block, [&] { copies = weights_->copy_values(block, tensors); });
    return copies;
  }

  void keep_resident(size_t block, const at::Tensor& tensor) {
    const Turn turn(*this);
    check_block(block);
    check_whole();
    naming(block, [&] { weights_->keep_resident(block, tensor); });
  }

  Stats stats() const {
    const std::scoped_lock lock(mutex_);
    if (!ring_) return last_stats_;
    const Timeline& timeline = ring_->timeline();
    return {timeline.total(),
            ring_->slots(),
            ring_->slot_bytes(),
            weights_->resident_bytes(),
            weights_->store()->host_bytes(),
            weights_->plan().streamed,
            timeline.by_block()};
  }

  std::string trace() const {
    const std::scoped_lock lock(mutex_);
    return (ring_ ? ring_->timeline() : last_timeline_).to_trace(names_);
  }

  Status detach(bool restore) {
    std::optional<ModelGuard::Change> last_update;
    if (has_update_waiting()) last_update.emplace(*guard_).shut();
    const Turn turn(*this);
    if (!weights_) return {};
    Status outcome = stop();
    if (next_) {
      const char* harm = "the last update was not made";
      const Status updated = attempt([&] {
        const Update next = prepare_update();
        harm = "the resident tensors mix two versions";
        begin_update(next);
        next.load_rest();
        note_whole();
      });
      next_ = nullptr;
      if (!updated.ok()) outcome = updated.within(harm);
    }
    const Status returned = weights_->give_back(restore);
    weights_ = nullptr;
    return outcome.ok() ? returned : outcome;
  }

  Status drop() {
    const Turn turn(*this);
    if (!weights_) return {};
    Status outcome = stop();
    weights_->abandon();
    weights_ = nullptr;
    return outcome;
  }

 private:
  /// A backward pass, which lasts while `alive` does.
  struct Backward {
    int number = -1;
    std::weak_ptr<void> alive;
  };

  struct Running {
    size_t block;
    std::thread::id thread;
    std::optional<Backward> backward;
    uint64_t first_node = 0;
  };

  /// The lock, for a call that waits. A wait runs the program's signal handlers and deferred work,
  /// which may call in.
  class Turn {
   public:
    explicit Turn(State& state) : lock_(state.mutex_), taken_(state.turn_taken_) {
      if (std::exchange(taken_, true)) {
        throw InvalidArgumentError("this thread is already waiting in the streamer");
      }
    }
    ~Turn() { taken_ = false; }

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    bool& taken_;
  };

  bool has_update_waiting() const {
    const std::scoped_lock lock(mutex_);
    return next_ != nullptr;
  }

  void check_process() const {
    if (is_inherited())
      throw InvalidArgumentError("a forked child cannot use its parent's streamer");
  }

  /// Blocks in host memory are changed by a reloader, whose guard keeps the passes out.
  void check_whole() const {
    if (weights_->source()) guard_->check_whole();
  }

  void check_no_update_since(uint64_t updates) const {
    if (updates == updates_) return;
    throw InvalidArgumentError("the weights were updated between a forward pass and its backward");
  }

  void check_attached() const {
    if (!ring_) throw InvalidArgumentError("the streamer has been detached");
  }

  void check_block(size_t block) const {
    check_attached();
    if (block >= names_.size()) {
      throw InvalidArgumentError("there is no block ", block, " among ", names_.size());
    }
  }

  /// Carries the error of deferred work past those who would put it down to a block.
  struct WorkFailed {
    std::exception_ptr error;
  };

  bool work(WorkQueue& queue) {
    worker_ = std::this_thread::get_id();
    try {
      const bool ran = queue.try_run_next();
      worker_ = std::thread::id();
      return ran;
    } catch (...) {
      worker_ = std::thread::id();
      throw WorkFailed{std::current_exception()};  // NOLINT(*-exception-baseclass)
    }
  }

  template <class Body>
  void naming(size_t block, const Body& body) {
    try {
      body();
    } catch (const WorkFailed& failed) {
      std::rethrow_exception(failed.error);
    } catch (const Error&) {
      Status::current().within(text("cannot load the block ", quote(names_[block]))).check();
    }
  }

  /// `call`, for autograd to make at any later time. It does nothing once the streaming has ended.
  template <class Call>
  std::function<void()> for_autograd(Call call) {
    return [weak = weak_from_this(), call] {
      const std::shared_ptr<State> state = weak.lock();
      if (!state) return;
      const auto body = [&] {
        // The work would be waiting for this thread, and holding the lock.
        if (state->worker_ != std::thread::id()) {
          throw InvalidArgumentError("deferred work cannot run backward through a streamed block");
        }
        const Turn turn(*state);
        if (state->ring_) call(*state);
      };
      state->around_backward_ ? state->around_backward_(body) : body();
    };
  }

  /// Sees that `block` is the one that is running.
  Running& visit(size_t block) {
    const std::optional<int> backward = current_backward();
    const std::thread::id thread = std::this_thread::get_id();
    if (backward && running_ && is_in_use() && running_->backward && running_->block == block &&
        running_->thread == thread) {
      return *running_;
    }
    take_over().check();
    check_whole();
    if (backward) {
      check_no_update_since(updates_at_forward_);
      watch_backward(*backward);
    } else {
      runner_ = thread;
      updates_at_forward_ = updates_;
    }
    naming(block, [&] { load({block, backward ? Phase::kBackward : Phase::kForward}); });
    return running_.emplace(block, thread, backward ? std::optional(backward_) : std::nullopt);
  }

  void load(Visit visit) {
    Residency* residency = weights_->residency(visit.block);
    const bool has_home = residency != nullptr && weights_->home() != nullptr;
    if (weights_->home() != nullptr && begins_pass(visit)) drop_exposed_blocks();
    if (has_home && take_edit_at_home(visit.block)) drop_stale_blocks();
    const Memory* slot = &ring_->acquire(visit, meanwhile_);
    if (has_home && meanwhile_ && take_edit_at_home(visit.block)) {
      ring_->release();
      drop_stale_blocks();
      slot = &ring_->acquire(visit);
    }
    if (residency == nullptr) return;
    if (const std::string* name = residency->find_replaced(); name && !warned_of_replacement_) {
      warned_of_replacement_ = true;
      warn(text("the offloaded parameter ", quote(*name), " was given new data, as a cast does. ",
                "It and any like it are resident from now on, outside the budget"));
    }
    residency->attach(*slot, has_home ? Vigilance::kSuspect : Vigilance::kProve);
  }

  /// Sees that the last block of this backward pass is left when the pass ends.
  void watch_backward(int number) {
    if (backward_.number == number) return;
    backward_ = {number, at_backward_end(for_autograd([number](State& state) {
                   const std::optional<Running>& last = state.running_;
                   if (last && last->backward && last->backward->number == number) {
                     state.finish_block().check();
                   }
                 }))};
  }

  /// Whether this is the first visit of a forward pass, as far as can be told.
  bool begins_pass(Visit visit) {
    const std::optional<Visit> last = std::exchange(last_visit_, visit);
    if (visit.phase != Phase::kForward) return false;
    const uint64_t calls = guard_->calls();
    return std::exchange(calls_at_last_visit_, calls) != calls || !last ||
           last->phase != Phase::kForward || visit.block <= last->block;
  }

  bool take_edit_at_home(size_t block) {
    Residency* residency = weights_->residency(block);
    if (residency == nullptr || !residency->take_edit()) return false;
    is_exposed_[block] = true;
    return true;
  }

  /// Nothing reports a write through an address that was taken earlier, so what was fetched of
  /// these blocks before the pass began may be stale.
  void drop_exposed_blocks() {
    for (size_t block = 0; block < names_.size(); ++block) {
      if (is_exposed_[block]) ring_->discard(block);
    }
  }

  /// A block that was changed at home may have been prefetched before. An optimiser changes them
  /// all, and the changes are taken now so that those fetched from here on do not look stale.
  void drop_stale_blocks() {
    for (size_t block = 0; block < names_.size(); ++block) {
      take_edit_at_home(block);
      ring_->discard(block);
    }
  }

  /// Whether a block is running, other than for a backward pass that has failed.
  bool is_in_use() const {
    return running_ && !(running_->backward && running_->backward->alive.expired());
  }

  /// Leaves whichever block is running, unless another thread still needs it.
  Status take_over() {
    if (running_ && is_in_use() && running_->thread != std::this_thread::get_id()) {
      throw InvalidArgumentError("another thread is running the block ",
                                 quote(names_[running_->block]), "; passes cannot overlap");
    }
    return finish_block();
  }

  Status finish_block() {
    if (!running_) return {};
    const size_t block = running_->block;
    running_.reset();
    Status outcome;
    if (Residency* residency = weights_->residency(block)) {
      if (const auto edited = residency->take_edit()) outcome = keep_edit(*edited);
      if (!outcome.ok()) ring_->discard(block);
      if (const std::string* name = residency->find_lent(); name != nullptr && outcome.ok()) {
        outcome = {Code::kInvalidArgument,
                   text("a NumPy view of ", quote(*name), " has outlived its block's run, and its ",
                        "memory is about to hold another block (copy it, or keep the weight ",
                        "`resident`)")};
      }
      weights_->put_away(block);
    }
    ring_->release();
    return outcome;
  }

  Status keep_edit(const std::string& name) {
    if (HostStore* home = weights_->home()) {
      return attempt([&] { ring_->write_back(*home); })
          .within(text("cannot keep the change to ", quote(name)));
    }
    return {Code::kInvalidArgument,
            text("the offloaded parameter ", quote(name), " was changed in place, and the change ",
                 "cannot be kept (offload to host memory, or detach the streamer first)")};
  }

  /// Leaves `next_` for the guard to have made, once no request is open.
  void defer_update() {
    guard_->defer(this, [weak = weak_from_this()] {
      if (const std::shared_ptr<State> state = weak.lock()) state->make_update();
    });
  }

  void make_update() {
    check_process();
    const Turn turn(*this);
    if (!ring_ || !next_) return;
    if (current_backward()) return defer_update();  // This request is only a recomputation.
    try {
      take_over().check();
      const Update next = prepare_update();
      begin_update(next);
      ring_->change_store(weights_->store());
      next.load_rest();
      weights_->add_cache();
      ring_->change_store(weights_->store());
    } catch (...) {
      if (next_) defer_update();
      throw;
    }
    next_ = nullptr;
    note_whole();
    ring_->prefetch();
  }

  /// An update that cannot be prepared is given up, unless it is needed to mend an earlier failure.
  Update prepare_update() try {
    Update next = next_();
    weights_->check_blocks_in(*next.blocks);
    return next;
  } catch (...) {
    if (guard_->ledger()->verdict().ok()) next_ = nullptr;
    throw;
  }

  void begin_update(const Update& next) {
    guard_->ledger()->set_fault(
        "an update failed part-way, so the weights mix two versions (load all of them again)");
    ++updates_;
    weights_->change_source(next.blocks);
  }

  void note_whole() const {
    const uint64_t number = version_in_pool(weights_->source().get()).value_or(0);
    guard_->ledger()->reset(number);
  }

  Status stop() {
    if (!ring_) return {};
    Status outcome = take_over();
    guard_->defer(this, nullptr);
    last_stats_ = stats();
    last_timeline_ = ring_->timeline();
    ring_ = nullptr;
    meanwhile_ = nullptr;
    return outcome;
  }

  const std::vector<std::string> names_;
  const std::function<void(const std::function<void()>&)> around_backward_;
  const std::shared_ptr<ModelGuard> guard_;
  const ProcessMark process_;
  mutable std::recursive_mutex mutex_;
  bool turn_taken_ = false;
  std::unique_ptr<PlacedWeights> weights_;
  /// Null once the streaming has ended.
  std::unique_ptr<SlotRing> ring_;
  std::optional<Running> running_;
  bool warned_of_replacement_ = false;

  /// The latest.
  Backward backward_;
  std::function<bool()> meanwhile_;
  /// The thread that is running deferred work for the streamer. It can be read without the lock.
  std::atomic<std::thread::id> worker_;

  /// By block: whether the program may hold the address of its home.
  std::vector<bool> is_exposed_;
  std::optional<Visit> last_visit_;
  uint64_t calls_at_last_visit_ = 0;

  /// Prepares the update that is waiting or has failed part-way, if there is one.
  std::function<Update()> next_;
  /// How many updates have begun: by now, and by the latest forward pass.
  uint64_t updates_ = 0;
  uint64_t updates_at_forward_ = 0;
  /// The thread that last ran a block forward.
  std::thread::id runner_ = std::this_thread::get_id();

  Stats last_stats_;
  Timeline last_timeline_{0};
};

Streamer::Streamer(const ModelState& model, const OffloadOptions& options)
    : state_(make_process_bound<State>(model, options)) {}

Streamer::Streamer(Streamer&&) noexcept = default;

Streamer::~Streamer() {
  if (!state_ || state_->is_inherited()) return;
  const Status status = attempt([&] { state_->drop().check(); });
  if (!status.ok()) warn(status.within("on dropping a streamer").message());
}

const std::vector<std::string>& Streamer::blocks() const { return state_->names(); }
void Streamer::enter(size_t block) { state_->enter(block); }
void Streamer::leave(size_t block, at::TensorList outputs) { state_->leave(block, outputs); }
void Streamer::update(const std::shared_ptr<const Source>& source) { state_->update(source); }
void Streamer::update_with(std::function<Update()> prepare) { state_->update(std::move(prepare)); }
void Streamer::begin_pass() { state_->guard().enter(ModelGuard::kModel); }
void Streamer::end_pass() { state_->guard().leave_latest(); }
std::optional<uint64_t> Streamer::version() const { return version_in_pool(source().get()); }
std::shared_ptr<const Source> Streamer::source() const { return state_->source(); }
NamedTensors Streamer::copy_values(size_t block, const NamedTensors& tensors) {
  return state_->copy_values(block, tensors);
}
void Streamer::keep_resident(size_t block, const at::Tensor& tensor) {
  state_->keep_resident(block, tensor);
}
Streamer::Stats Streamer::stats() const { return state_->stats(); }
Status Streamer::detach(bool restore) { return state_->detach(restore); }

void Streamer::save_trace(const std::filesystem::path& path) const {
  OutputFile file(path);
  file.write(state_->trace());
  file.commit();
}

}  // namespace towline
