#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include <towline/transport/event.hpp>

namespace towline {

/// Tracks the slices that are still on their way to one grant although their writes have failed. A
/// later write waits for them, because another stream could carry it past them, and they would then
/// overwrite it.
///
/// Each `Lease` has one. `Requester` and the staging pipeline add to it, and `Connection` asks it
/// before a write starts. Any thread may use it.
class StrayWrites {
 public:
  /// Returns a token for a stray slice. The slice counts as under way until the token is dropped.
  std::shared_ptr<const void> add() {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<const void> token = token_.lock();
    if (token) return token;
    // All the stray slices share one token, and dropping the last reference ends the event.
    const Event landed;
    token.reset(this, [landed](const void* /*unowned*/) {
      static_cast<void>(attempt([&] { landed.set(); }));
    });
    token_ = token;
    landed_ = landed;
    return token;
  }

  /// Returns an event that ends when no stray slice is left, or nothing if there is none now.
  std::optional<Event> all_landed() {
    const std::scoped_lock lock(mutex_);
    return token_.expired() ? std::nullopt : landed_;
  }

 private:
  std::mutex mutex_;
  std::weak_ptr<const void> token_;
  /// The event that the current token ends. It is kept here because locking the token to reach it
  /// could drop the last reference, and so end the event under the caller's locks.
  std::optional<Event> landed_;
};

}  // namespace towline
