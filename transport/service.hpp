#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace towline {

/// Answers one peer's `Peer::call`s: small requests about tensors, never the tensors themselves.
///
/// Each peer gets an instance of its own. It is called on a worker thread, one request at a time,
/// and destroyed there when the peer goes, which frees whatever it held for that peer.
class Service {
 public:
  virtual ~Service() = default;

  /// An exception reaches the caller with its type and message.
  virtual std::string answer(std::string_view request) = 0;
};

using ServiceFactory = std::function<std::unique_ptr<Service>()>;

}  // namespace towline
