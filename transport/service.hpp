#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <towline/transport/event.hpp>

namespace towline {

/// Answers one peer's `Peer::call`s: small requests about tensors, never the tensors themselves.
///
/// Each peer gets an instance of its own. It is called on a worker thread, one request at a time,
/// and destroyed there when the peer goes, which frees whatever it held for that peer.
class Service {
 public:
  virtual ~Service() = default;

  /// Comes first for each request. With an event, `answer` waits until that has ended well, and its
  /// failure is the answer. No thread waits meanwhile, and later requests pass this one.
  virtual std::optional<Event> defer(std::string_view /*request*/) { return std::nullopt; }

  /// An exception reaches the caller with its type and message.
  virtual std::string answer(std::string_view request) = 0;
};

using ServiceFactory = std::function<std::unique_ptr<Service>()>;

}  // namespace towline
