#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <towline/transport/event.hpp>

namespace towline {

/// A service answers one peer's `Peer::call`s. These are small requests about tensors, and never
/// carry the tensors themselves.
///
/// Each peer gets an instance of its own. The instance is called on a worker thread, one request at
/// a time. It is destroyed on a worker when the peer goes, which frees whatever it held for that
/// peer.
class Service {
 public:
  virtual ~Service() = default;

  /// This is called before `answer` for each request. If it returns an event, `answer` is called
  /// only once that event has succeeded, and if the event fails, the caller gets its error. No
  /// thread waits meanwhile, and later requests may be answered before this one.
  virtual std::optional<Event> defer(std::string_view /*request*/) { return std::nullopt; }

  /// Returns the reply to a request. An exception reaches the caller with its type and message.
  virtual std::string answer(std::string_view request) = 0;
};

using ServiceFactory = std::function<std::unique_ptr<Service>()>;

}  // namespace towline
