#include <ATen/autocast_mode.h>

#include <algorithm>

#include <towline/common/log.hpp>
#include <towline/engine/offload/streamer/state.hpp>
#include <towline/engine/offload/training/backward.hpp>

namespace towline {

void Streamer::State::enter(size_t block) {
  check_process();
  const Turn turn(*this);
  check_block(block);
  visit(block).first_node = next_node_number();
}

void Streamer::State::leave(size_t block, at::TensorList outputs) {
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
    hook_nodes(outputs, running_->first_node, to_torch(weights_->device()), for_autograd(come_back),
               for_autograd(move_on));
  }
  // In a backward pass this was a recomputation, whose nodes are about to run.
  if (running_ && !running_->backward) finish_block().check();
}

bool Streamer::State::work(WorkQueue& queue) {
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

std::function<void()> Streamer::State::for_autograd(std::function<void(State&)> call) {
  return [weak = weak_from_this(), call = std::move(call)] {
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

Streamer::State::Running& Streamer::State::visit(size_t block) {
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

void Streamer::State::load(Visit visit) {
  const Memory& slot =
      home_edits_ ? home_edits_->acquire(visit, meanwhile_) : ring_->acquire(visit, meanwhile_);
  Residency* residency = weights_->residency(visit.block);
  if (residency == nullptr) return;
  if (const std::string* name = residency->find_replaced(); name && !warned_of_replacement_) {
    warned_of_replacement_ = true;
    warn(text("the offloaded parameter ", quote(*name), " was given new data, as a cast does. ",
              "It and any like it are resident from now on, outside the budget"));
  }
  residency->attach(slot,
                    home_edits_ ? home_edits_->vigilance(visit.block) : WriteDetection::kProve);
}

void Streamer::State::watch_backward(int number) {
  if (backward_.number == number) return;
  backward_ = {number, at_backward_end(for_autograd([number](State& state) {
                 const std::optional<Running>& last = state.running_;
                 if (last && last->backward && last->backward->number == number) {
                   state.finish_block().check();
                 }
               }))};
}

bool Streamer::State::is_in_use() const {
  return running_ && !(running_->backward && running_->backward->alive.expired());
}

Status Streamer::State::take_over() {
  if (running_ && is_in_use() && running_->thread != std::this_thread::get_id()) {
    throw InvalidArgumentError("another thread is running the block ",
                               quote(names_[running_->block]), "; passes cannot overlap");
  }
  return finish_block();
}

Status Streamer::State::finish_block() {
  if (!running_) return {};
  const size_t block = running_->block;
  running_.reset();
  Status outcome;
  if (Residency* residency = weights_->residency(block)) {
    std::optional<std::string> edited;
    outcome = attempt([&] { edited = residency->take_edit(); });
    if (edited) outcome = keep_edit(block, *edited);
    if (!outcome.ok()) ring_->discard(block);
    if (const std::string* name = residency->find_lent(); name != nullptr && outcome.ok()) {
      outcome = {Code::kInvalidArgument,
                 text("a DLPack or NumPy view of ", quote(*name), " has outlived its block's run, ",
                      "and its memory is about to hold another block (copy it, or keep the weight ",
                      "`resident`)")};
    }
    weights_->put_away(block);
  }
  ring_->release();
  return outcome;
}

Status Streamer::State::keep_edit(size_t block, const std::string& name) {
  if (home_edits_) {
    return attempt([&] { home_edits_->write_back(block); })
        .within(text("cannot keep a change to the block ", quote(names_[block])));
  }
  return {Code::kInvalidArgument,
          text("the offloaded parameter ", quote(name), " was changed in place, and the change ",
               "cannot be kept (offload to host memory, or detach the streamer first)")};
}

}  // namespace towline
