#include <atomic>
#include <utility>
#include <vector>

#include <towline/common/log.hpp>
#include <towline/common/process.hpp>
#include <towline/common/recycler.hpp>
#include <towline/common/wait.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/transport/event.hpp>
#include <towline/transport/io/device_loop.hpp>

namespace towline {

namespace {

/// Runs a callback, and logs what it throws. The thread that ends an event is in the middle of
/// other work, and the other callbacks must still run.
template <class Callback, class... Arguments>
void call_back(const Callback& callback, const Arguments&... arguments) {
  const Status thrown = attempt([&] { callback(arguments...); });
  if (thrown.ok()) return;
  static_cast<void>(attempt([&] { warn(thrown.within("an event's callback threw").message()); }));
}

}  // namespace

struct Event::EventState {
  ProcessMark process;
  std::mutex mutex;
  std::condition_variable ended;
  std::optional<Clock::time_point> ended_at;
  /// This is set after the outcome, so that a finished event can be asked without the lock.
  std::atomic<bool> has_ended = false;
  Status outcome;  ///< The outcome is constant once `ended_at` is set.
  std::vector<std::function<void(const Status&)>> callbacks;
  std::optional<Marks> marks;  ///< The marks are constant once they are set.
  std::vector<std::function<void(const Status&, const Marks&)>> early_callbacks;
};

Event::Event() : state_(make_recycled<EventState>()) {}

Event Event::record(Stream& stream) {
  const Event event;
  event.set_at({stream.mark()});
  return event.read_only();
}

void Event::set(Status outcome) const {
  if (!settable_) throw InvalidArgumentError("this event cannot be set: it ends by itself");
  // A waiter may destroy this handle as soon as it wakes.
  const std::shared_ptr<EventState> state = state_;
  std::unique_lock lock(state->mutex);
  if (state->ended_at) return;
  state->ended_at = Clock::now();
  state->outcome = std::move(outcome);
  state->has_ended.store(true, std::memory_order_release);
  const auto callbacks = std::exchange(state->callbacks, {});
  const auto early_callbacks = std::exchange(state->early_callbacks, {});
  lock.unlock();
  state->ended.notify_all();
  for (const auto& callback : early_callbacks) call_back(callback, state->outcome, Marks());
  for (const auto& callback : callbacks) call_back(callback, state->outcome);
}

void Event::set_queued(Marks marks) const {
  if (!settable_) throw InvalidArgumentError("this event cannot be set: it ends by itself");
  const std::shared_ptr<EventState> state = state_;
  std::unique_lock lock(state->mutex);
  if (state->ended_at || state->marks) return;
  const Marks& kept = state->marks.emplace(std::move(marks));
  const auto callbacks = std::exchange(state->early_callbacks, {});
  lock.unlock();
  state->ended.notify_all();
  for (const auto& callback : callbacks) call_back(callback, Status(), kept);
}

void Event::set_at(Marks marks) const {
  if (marks.empty()) {
    set();
    return;
  }
  const Event self = *this;
  self.set_queued(marks);
  // The watcher is never destroyed, because an event can be pending while the process exits.
  static auto* const kWatcher = new DeviceLoop("towline-events");
  const bool posted = kWatcher->post([self, marks = std::move(marks)] {
    const Status watched = attempt([&] {
      kWatcher->when_reached(marks, [self](const Status& outcome) { self.set(outcome); });
    });
    if (!watched.ok()) self.set(attempt([&] { towline::await(marks); }));
  });
  if (!posted) self.set({Code::kInvalidArgument, "a forked child cannot use its parent's GPUs"});
}

bool Event::done() const { return state_->has_ended.load(std::memory_order_acquire); }

Status Event::check_process() const {
  if (settable_ || !state_->process.inherited() || done()) return {};
  return {Code::kInvalidArgument, "this transfer belongs to the parent process"};
}

void Event::await(std::optional<Duration> timeout, bool or_queued) const {
  check_process().check();
  std::unique_lock lock(state_->mutex);
  if (!wait_interruptibly(state_->ended, lock, timeout,
                          [&] { return state_->ended_at || (or_queued && state_->marks); })) {
    throw TimeoutError("still pending after a wait of ",
                       format_duration(timeout.value_or(Duration{})));
  }
}

void Event::wait(std::optional<Duration> timeout) const {
  await(timeout, false);
  state_->outcome.check();
}

void Event::wait_on(Stream& stream, std::optional<Duration> timeout) const {
  await(timeout, true);
  on_queued([&](const Status& outcome, const Marks& marks) {
    outcome.check();  // By now this callback runs at once, and so it may throw.
    for (const auto& mark : marks) stream.wait(*mark);
  });
}

Status Event::outcome() const {
  if (done()) return state_->outcome;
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
  std::unique_lock lock(state_->mutex);
  if (!state_->ended_at) {
    state_->callbacks.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback(state_->outcome);
}

void Event::on_queued(std::function<void(const Status&, const Marks&)> callback) const {
  std::unique_lock lock(state_->mutex);
  if (state_->ended_at) {
    lock.unlock();
    callback(state_->outcome, {});
  } else if (const std::optional<Marks>& marks = state_->marks) {
    lock.unlock();
    callback({}, *marks);
  } else {
    state_->early_callbacks.push_back(std::move(callback));
  }
}

Event Event::read_only() const {
  Event view = *this;
  view.settable_ = false;
  return view;
}

std::optional<Event> gate_for(const Memory& memory, std::optional<Event> after) {
  if (!memory.on_device()) return after;
  Event gate;
  const auto join = [gate, own = mark_current_streams(memory)](const Status& outcome,
                                                               const Marks& others) {
    const Status queued = !outcome.ok() ? outcome : attempt([&] {
      Marks marks = others;
      marks.insert(marks.end(), own.begin(), own.end());
      gate.set_at(std::move(marks));
    });
    if (!queued.ok()) gate.set(queued);
  };
  after ? after->on_queued(join) : join({}, {});
  return gate;
}

}  // namespace towline
