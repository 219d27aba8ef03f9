#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include <towline/transport/event.hpp>

namespace towline {

/// The slices that are still on their way to one grant though their writes have ended. A later
/// write waits for them, since another stream could carry it past them, and they would then
/// overwrite it. Any thread may use it.
class StrayWrites {
 public:
  /// Counts some slices for as long as the result lives.
  std::shared_ptr<const void> add() {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<const StrayWriteToken> token = token_.lock();
    if (token) return token;
    token_ = token = std::make_shared<const StrayWriteToken>();
    landed_ = token->landed;
    return token;
  }

  /// An event that ends when none is left. Empty if there is none now.
  std::optional<Event> all_landed() {
    const std::scoped_lock lock(mutex_);
    return token_.expired() ? std::nullopt : landed_;
  }

 private:
  /// x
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
  /// The group's event. Reaching it through the group could end that under the caller's locks.
  std::optional<Event> landed_;
};

}  // namespace towline
