#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>

namespace towline {

/// One-shot readiness: the only way that copies and compute are ordered. An event ends once, well
/// or with an error. Copies are the same event, and any thread may use one.
class Event {
 public:
  Event();

  /// Ends the event, unless it has ended. Throws for a transfer, which ends by itself.
  void set(Status outcome = {}) const;

  /// Whether it has ended, well or not.
  bool done() const;

  /// Returns once it has ended well; throws its error if it has not.
  /// A `timeout` only stops the waiting, with TimeoutError.
  void wait(std::optional<Duration> timeout = std::nullopt) const;

  /// Waits, with no interruption, and gives the outcome as a value.
  Status outcome() const;

  /// When it ended. Empty until then.
  std::optional<Clock::time_point> ended_at() const;

  /// Calls `callback` on the thread that ends the event, or at once if it has ended.
  /// That may be a transport thread, or any that is starting or awaiting a transfer: the callback
  /// must not block, throw, own a Towline handle, or take a lock that is held around such calls.
  void on_end(std::function<void(const Status&)> callback) const;

  /// The same event, for those who may wait for it but not set it.
  Event read_only() const;

 private:
  struct State;

  /// A transfer that a forked child inherits will never end there.
  Status check_process() const;

  std::shared_ptr<State> state_;
  bool settable_ = true;
};

}  // namespace towline
