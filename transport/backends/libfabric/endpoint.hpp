#pragma once

#include <towline/transport/backends/libfabric/domain.hpp>

namespace towline::libfabric {

/// A reliable-datagram endpoint on one device, with its own completion queue and address vector.
/// One such endpoint could serve every peer, but libfabric can neither cancel a request nor shut
/// one peer out, except by closing the endpoint. So each link and each target endpoint has its own
/// on every device, and destroying them is the fence.
///
/// The thread that connects or accepts makes it, and it then belongs to the backend's loop.
class FabricEndpoint {
 public:
  explicit FabricEndpoint(FabricDomain& domain);

  /// Throws if the provider would copy a GPU's memory itself. This takes no queue pair.
  static void check_gpudirect(const FabricDomain& domain);

  fid_ep* handle() const { return endpoint_.get(); }
  const std::string& address() const { return address_; }

  /// Enters the address of one of the peer's endpoints, and returns its number for requests.
  fi_addr_t add_peer(const std::string& address);

  /// Lets the provider work, and returns the first entries of `into`, filled with the requests that
  /// have completed. Throws ConnectionError if one has failed, or the provider's own traffic has.
  std::span<const fi_cq_entry> poll(std::span<fi_cq_entry> into);

  /// Closes the endpoint, after which the provider touches no memory on its behalf. Once a peer may
  /// know the address, call this before the destructor.
  void close();

 private:
  void check_events();

  FabricDomain& domain_;
  FabricHandle<fid_cq> completions_;
  FabricHandle<fid_av> peers_;
  /// Only an endpoint on EFA has this.
  FabricHandle<fid_eq> events_;
  FabricHandle<fid_ep> endpoint_;
  std::string address_;
};

}  // namespace towline::libfabric
