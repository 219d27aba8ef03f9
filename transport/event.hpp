#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

/// An event signals readiness once, and is the only means by which copies and compute are ordered.
/// It ends either with success or with an error. Copies of this handle are the same event, and any
/// thread may use one.
class Event {
 public:
  Event();

  /// Returns an event that ends when the stream has done the work that it has now.
  static Event record(Stream& stream);

  /// Ends the event, unless it has already ended. Throws for a transfer, which ends by itself.
  void set(Status outcome = {}) const;

  /// Ends the event when devices reach `marks`. From now on a stream can wait for the event with no
  /// help from the host. Call this at most once, and do not combine it with `set`.
  void set_at(Marks marks) const;

  /// Returns true once the event has ended, with success or with an error.
  bool done() const;
  /// Returns true if the event has ended with an error.
  bool failed() const { return done() && !outcome().ok(); }

  /// Blocks until the event ends, and throws its error if it failed. When `timeout` passes, this
  /// throws TimeoutError, and the work behind the event goes on.
  void wait(std::optional<Duration> timeout = std::nullopt) const;

  /// Makes the stream's later work wait for the event. This thread blocks, as in `wait`, only for
  /// work that no device has been given yet, such as bytes that are still on the network.
  void wait_on(Stream& stream, std::optional<Duration> timeout = std::nullopt) const;

  /// Blocks until the event ends, and returns the outcome as a value. It cannot be interrupted.
  Status outcome() const;

  /// Returns the time at which the event ended, or nothing while it is pending.
  std::optional<Clock::time_point> ended_at() const;

  /// Calls `callback` on the thread that ends the event, or at once if the event has ended. That
  /// thread may be a transport thread, or any thread that is starting or awaiting a transfer. So
  /// the callback must not block, own a Towline handle, or take a lock that is held around such
  /// calls. A std::exception that the callback throws on that thread is logged.
  void on_end(std::function<void(const Status&)> callback) const;

  /// Works like `on_end`, but calls back as soon as all that is left is for devices to reach some
  /// marks.
  void on_queued(std::function<void(const Status&, const Marks&)> callback) const;
  /// Announces the marks for `on_queued`. The caller must itself `set` the event when devices reach
  /// them.
  void set_queued(Marks marks) const;

  /// Returns a handle to the same event that can wait for it, but cannot set it.
  Event read_only() const;

 private:
  struct EventState;

  /// Fails for a pending transfer that a forked child has inherited, since it will never end there.
  Status check_process() const;
  void await(std::optional<Duration> timeout, bool or_queued) const;

  std::shared_ptr<EventState> state_;
  bool settable_ = true;
};

/// Returns the event that must end before a transfer may touch `memory`. It covers `after`, and the
/// work that this thread has queued on the devices that hold the memory. For host memory it is
/// `after` itself.
std::optional<Event> gate_for(const Memory& memory, std::optional<Event> after = std::nullopt);

}  // namespace towline
