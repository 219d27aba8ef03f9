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
    std::shared_ptr<const StrayWriteToken> token = token_.lock();
    if (token) return token;
    token_ = token = std::make_shared<const StrayWriteToken>();
    landed_ = token->landed;
    return token;
  }

  /// Returns an event that ends when no stray slice is left, or nothing if there is none now.
  std::optional<Event> all_landed() {
    const std::scoped_lock lock(mutex_);
    return token_.expired() ? std::nullopt : landed_;
  }

 private:
  /// All the stray slices share one token, and dropping the last reference to it ends the event.
  struct StrayWriteToken {
    StrayWriteToken() = default;
    StrayWriteToken(const StrayWriteToken&) = delete;
    StrayWriteToken& operator=(const StrayWriteToken&) = delete;
    ~StrayWriteToken() {
      static_cast<void>(attempt([&] { landed.set(); }));
    }

    const Event landed;
  };

  std::mutex mutex_;
  std::weak_ptr<const StrayWriteToken> token_;
  /// The current token's event. Locking the token to reach it could end the event under the
  /// caller's locks.
  std::optional<Event> landed_;
};

}  // namespace towline
