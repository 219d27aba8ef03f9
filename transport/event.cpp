#include <vector>

#include <towline/common/process.hpp>
#include <towline/common/recycler.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/event.hpp>

namespace towline {

struct Event::State {
  ProcessMark process;
  std::mutex mutex;
  std::condition_variable ended;
  std::optional<Clock::time_point> ended_at;
  Status outcome;  ///< Constant once `ended_at` is set.
  std::vector<std::function<void(const Status&)>> callbacks;
};

Event::Event() : state_(make_recycled<State>()) {}

void Event::set(Status outcome) const {
  if (!settable_) throw InvalidArgumentError("a transfer cannot be set: it ends by itself");
  // A waiter may destroy this handle as soon as it wakes.
  const std::shared_ptr<State> state = state_;
  std::vector<std::function<void(const Status&)>> callbacks;
  {
    const std::scoped_lock lock(state->mutex);
    if (state->ended_at) return;
    state->ended_at = Clock::now();
    state->outcome = std::move(outcome);
    callbacks.swap(state->callbacks);
  }
  state->ended.notify_all();
  for (const auto& callback : callbacks) callback(state->outcome);
}

bool Event::done() const { return ended_at().has_value(); }

Status Event::check_process() const {
  if (settable_ || !state_->process.inherited() || done()) return {};
  return {Code::kInvalidArgument, "this transfer belongs to the parent process"};
}

void Event::wait(std::optional<Duration> timeout) const {
  check_process().check();
  std::unique_lock lock(state_->mutex);
  if (!wait_interruptibly(state_->ended, lock, timeout,
                          [&] { return state_->ended_at.has_value(); })) {
    throw TimeoutError("still pending after a wait of ",
                       format_duration(timeout.value_or(Duration{})));
  }
  lock.unlock();
  state_->outcome.check();
}

Status Event::outcome() const {
  if (Status refusal = check_process(); !refusal.ok()) return refusal;
  std::unique_lock lock(state_->mutex);
  state_->ended.wait(lock, [&] { return state_->ended_at.has_value(); });
  return state_->outcome;
}

std::optional<Clock::time_point> Event::ended_at() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->ended_at;
}

void Event::on_end(std::function<void(const Status&)> callback) const {
  {
    const std::scoped_lock lock(state_->mutex);
    if (!state_->ended_at) {
      state_->callbacks.push_back(std::move(callback));
      return;
    }
  }
  callback(state_->outcome);
}

Event Event::read_only() const {
  Event view = *this;
  view.settable_ = false;
  return view;
}

}  // namespace towline
