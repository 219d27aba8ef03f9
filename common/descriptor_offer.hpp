#pragma once

#include <functional>

#include <towline/common/local_socket.hpp>

// This header hands descriptors to another process on this host, which asks for them one at a time.
// `Gpu::share` offers memory from cuMemCreate in this way, and a publisher offers a sealed share to
// its node. Any thread may use it.

namespace towline {

/// All that a process needs to fetch an offer's descriptors. It is a secret.
struct DescriptorTicket {
  SocketName server;
  uint64_t secret;
};

/// Gives descriptors to whoever has the ticket, for as long as the offer lives. One thread answers
/// for all of a process's offers.
class DescriptorOffer {
 public:
  /// Makes the descriptor with an index. It runs on the answering thread, and may throw to refuse.
  using Make = std::function<Descriptor(uint64_t index)>;

  DescriptorOffer(uint64_t count, Make make);
  DescriptorOffer(const DescriptorOffer&) = delete;
  DescriptorOffer& operator=(const DescriptorOffer&) = delete;
  /// Waits for any call of `make` that is under way.
  ~DescriptorOffer();

  DescriptorTicket ticket() const;

 private:
  class OfferServer;

  OfferServer& server_;
  const uint64_t secret_;
};

/// Returns one of an offer's descriptors. Throws ResourceError if the offer has ended, or if its
/// process has not answered within two seconds.
Descriptor fetch_descriptor(const DescriptorTicket& ticket, uint64_t index = 0);

}  // namespace towline
