#include <ATen/autocast_mode.h>

#include <algorithm>

#include <towline/common/log.hpp>
#include <towline/engine/offload/streamer/streamer_state.hpp>
#include <towline/engine/offload/training/backward.hpp>

namespace towline {

void StreamerState::enter(size_t block) {
  check_process();
  const NonReentrantLock exclusive(*this);
  check_block(block);
  ensure_running(block).first_node = next_node_number();
}

void StreamerState::leave(size_t block, at::TensorList outputs) {
  if (is_inherited()) return;
  const std::scoped_lock lock(mutex_);
  if (!running_ || running_->block != block || running_->thread != std::this_thread::get_id()) {
    return;
  }
  const NonReentrantLock exclusive(*this);
  at::autocast::clear_cache();  // The cache would keep a cast copy of every block.
  if (std::ranges::any_of(outputs, &at::Tensor::requires_grad)) {
    const auto reload_block = [block, updates = updates_](StreamerState& state) {
      state.check_no_update_since(updates);
      state.ensure_running(block);
    };
    const auto leave_block = [](StreamerState& state) {
      const std::optional<RunningBlock>& last = state.running_;
      if (last && last->backward && last->thread == std::this_thread::get_id()) {
        state.finish_block().check();
      }
    };
    hook_nodes(outputs, running_->first_node, to_torch(weights_->device()),
               for_autograd(reload_block), for_autograd(leave_block));
  }
  // In a backward pass this run was a recomputation, whose nodes are about to need the block.
  if (running_ && !running_->backward) finish_block().check();
}

bool StreamerState::run_deferred_work(WorkQueue& queue) {
  worker_ = std::this_thread::get_id();
  try {
    const bool ran = queue.try_run_next();
    worker_ = std::thread::id();
    return ran;
  } catch (...) {
    worker_ = std::thread::id();
    throw DeferredWorkError{std::current_exception()};  // NOLINT(*-exception-baseclass)
  }
}

std::function<void()> StreamerState::for_autograd(std::function<void(StreamerState&)> call) {
  return [weak = weak_from_this(), call = std::move(call)] {
    const std::shared_ptr<StreamerState> state = weak.lock();
    if (!state) return;
    const auto body = [&] {
      // The deferred work holds the streamer's lock while it waits for this thread, so taking the
      // lock would deadlock.
      if (state->worker_ != std::thread::id()) {
        throw InvalidArgumentError("deferred work cannot run backward through a streamed block");
      }
      const NonReentrantLock exclusive(*state);
      if (state->ring_) call(*state);
    };
    state->around_backward_ ? state->around_backward_(body) : body();
  };
}

StreamerState::RunningBlock& StreamerState::ensure_running(size_t block) {
  const std::optional<int> backward = current_backward();
  const std::thread::id thread = std::this_thread::get_id();
  if (backward && running_ && is_in_use() && running_->backward && running_->block == block &&
      running_->thread == thread) {
    return *running_;
  }
  finish_previous_block().check();
  check_whole();
  if (backward) {
    check_no_update_since(updates_at_forward_);
    watch_backward(*backward);
  } else {
    runner_ = thread;
    updates_at_forward_ = updates_;
  }
  name_block_in_errors(block,
                       [&] { load({block, backward ? Phase::kBackward : Phase::kForward}); });
  return running_.emplace(block, thread, backward ? std::optional(backward_) : std::nullopt);
}

void StreamerState::load(BlockRun run) {
  if (Device* device = weights_->device();
      device != nullptr && !ring_->serves_graphs() && device->current_stream()->capture()) {
    // A graph keeps the addresses that it copies from, which a source changes with each version.
    if (!host_edits_) {
      throw InvalidArgumentError("a CUDA graph can hold only blocks that were offloaded to host ",
                                 "memory (offload with no source, and update with a Reloader)");
    }
    ring_->hand_over_to_graphs(*weights_->host_store());
  }
  const Memory& slot =
      host_edits_ ? host_edits_->acquire(run, idle_work_) : ring_->acquire(run, idle_work_);
  Residency* residency = weights_->residency(run.block);
  if (residency == nullptr) return;
  if (const std::string* name = residency->find_replaced(); name && !warned_of_replacement_) {
    warned_of_replacement_ = true;
    warn(text("the offloaded parameter ", quote(*name), " was given new data, as a cast does. ",
              "It and any like it are resident from now on, outside the budget"));
  }
  residency->attach(
      slot, host_edits_ ? host_edits_->write_detection(run.block) : WriteDetection::kChangedBytes);
}

void StreamerState::watch_backward(int number) {
  if (backward_.number == number) return;
  backward_ = {number, at_backward_end(for_autograd([number](StreamerState& state) {
                 const std::optional<RunningBlock>& last = state.running_;
                 if (last && last->backward && last->backward->number == number) {
                   state.finish_block().check();
                 }
               }))};
}

bool StreamerState::is_in_use() const {
  return running_ && !(running_->backward && running_->backward->alive.expired());
}

Status StreamerState::finish_previous_block() {
  if (running_ && is_in_use() && running_->thread != std::this_thread::get_id()) {
    throw InvalidArgumentError("another thread is running the block ",
                               quote(names_[running_->block]), "; passes cannot overlap");
  }
  return finish_block();
}

Status StreamerState::finish_block() {
  if (!running_) return {};
  const size_t block = running_->block;
  running_.reset();
  Status outcome;
  if (Residency* residency = weights_->residency(block)) {
    std::optional<std::string> edited;
    outcome = attempt([&] { edited = residency->take_edit(); });
    if (edited) outcome = write_back_edit(block, *edited);
    if (!outcome.ok()) ring_->discard(block);
    if (const std::string* name = residency->find_external_view();
        name != nullptr && outcome.ok()) {
      outcome = {Code::kInvalidArgument,
                 text("a DLPack or NumPy view of ", quote(*name), " has outlived its block's run, ",
                      "and its memory is about to hold another block (copy it, or keep the weight ",
                      "`resident`)")};
    }
    weights_->unload(block);
  }
  ring_->release();
  return outcome;
}

Status StreamerState::write_back_edit(size_t block, const std::string& name) {
  if (host_edits_) {
    return attempt([&] { host_edits_->write_back(block); })
        .within("cannot keep a change to the block ", quote(names_[block]));
  }
  return {Code::kInvalidArgument,
          text("the offloaded parameter ", quote(name), " was changed in place, and the change ",
               "cannot be kept (offload to host memory, or detach the streamer first)")};
}

}  // namespace towline
