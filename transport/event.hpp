#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// One-shot readiness: the only way that copies and compute are ordered. An event ends once, well
/// or with an error. Copies are the same event, and any thread may use one.
class Event {
 public:
  Event();

  /// One that ends when the stream has done the work that it has now.
  static Event record(Stream& stream);

  /// Ends the event, unless it has ended. Throws for a transfer, which ends by itself.
  void set(Status outcome = {}) const;

  /// Ends the event when devices reach `marks`. From now on a stream can wait for it with no help
  /// from the host. Call it once at most, and not beside `set`.
  void set_at(Marks marks) const;

  /// Whether it has ended, well or not.
  bool done() const;
  /// Whether it has ended with an error.
  bool failed() const { return done() && !outcome().ok(); }

  /// Returns once it has ended well; throws its error if it has not.
  /// A `timeout` only stops the waiting, with TimeoutError.
  void wait(std::optional<Duration> timeout = std::nullopt) const;

  /// Makes the stream's later work wait for the event. This thread waits, as in `wait`, only for
  /// what no device has been given yet, such as bytes that are still on the network.
  void wait_on(Stream& stream, std::optional<Duration> timeout = std::nullopt) const;

  /// Waits, with no interruption, and gives the outcome as a value.
  Status outcome() const;

  /// When it ended. Empty until then.
  std::optional<Clock::time_point> ended_at() const;

  /// Calls `callback` on the thread that ends the event, or at once if it has ended.
  /// That may be a transport thread, or any that is starting or awaiting a transfer: the callback
  /// must not block, own a Towline handle, or take a lock that is held around such calls. A
  /// std::exception that it throws there is logged.
  void on_end(std::function<void(const Status&)> callback) const;

  /// As `on_end`, but as soon as all that is left is for devices to reach some marks.
  void on_queued(std::function<void(const Status&, const Marks&)> callback) const;
  /// Announces those marks, for a caller that will itself `set` the event when they are reached.
  void set_queued(Marks marks) const;

  /// The same event, for those who may wait for it but not set it.
  Event read_only() const;

 private:
  struct EventState;

  /// A transfer that a forked child inherits will never end there.
  Status check_process() const;
  void await(std::optional<Duration> timeout, bool or_queued) const;

  std::shared_ptr<EventState> state_;
  bool settable_ = true;
};

/// What must end before a transfer may touch `memory`: `after`, and the work that this thread has
/// queued on the devices that hold it. For host memory, that is `after` itself.
std::optional<Event> gate_for(const Memory& memory, std::optional<Event> after = std::nullopt);

}  // namespace towline
