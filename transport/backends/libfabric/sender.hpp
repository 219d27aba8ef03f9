#pragma once

#include <towline/transport/backend/backlog.hpp>
#include <towline/transport/backends/libfabric/endpoint.hpp>
#include <towline/transport/backends/libfabric/wire.hpp>

namespace towline::libfabric {

/// Posts slices on one device's endpoint, and lands them when their requests have completed, which
/// EFA does in any order. `FabricLink` has one for each device. Once the link has the target's
/// answer, only the backend's loop uses it. After any method has thrown, it can only be closed.
class FabricSender {
 public:
  FabricSender(FabricDomain& domain, size_t index, Counters& counters);
  FabricSender(const FabricSender&) = delete;
  FabricSender& operator=(const FabricSender&) = delete;

  const std::string& address() const { return endpoint_.address(); }
  /// Enters the addresses of all the target's ports, and queues a read from each of `probed`.
  void meet(const std::vector<TargetPort>& ports, const std::vector<size_t>& probed);

  bool busy() const { return cursor_ || !probes_.empty() || idle_requests_.size() < kQueueDepth; }
  /// Returns the bytes that have moved to or from one of the target's ports. Any thread may call
  /// it.
  uint64_t bytes_moved(size_t port) const { return bytes_moved_[port]; }

  /// Lands the slices that have finished. Returns true if any request had.
  bool reap(Backlog& backlog);
  /// Posts what was waiting for room. Returns true if there is room for more.
  bool flush();
  /// Returns the slices that `start` can take. Call it only when `flush` has returned true.
  SliceLimits limits() const;
  /// Makes `slice` the next that `flush` posts, to one of `partners`, which are the target's ports.
  void start(Slice slice, std::span<const size_t> partners);

  /// Closes the endpoint, and then drops the slices that were under way.
  void close(Backlog& backlog);

 private:
  struct FabricSlice {
    Slice slice;
    size_t port = 0;
    /// The bytes that have yet to land.
    uint64_t left = 0;
  };

  struct FabricRequest {
    /// The provider's own space. It comes first, since a completion gives its address.
    fi_context2 context{};
    /// This is null for a probe.
    FabricSlice* slice = nullptr;
    std::span<std::byte> local;
    /// The block that stands in for `local`. It is empty if `local` is registered.
    CopyBlock block;
  };

  /// Each posts one request, and returns false if the provider has no room for it.
  bool post_probe();
  bool post_segment(SegmentCursor& cursor);
  /// Posts the last idle request, which has been filled in.
  bool post(bool reads, size_t port, KeyWindow remote, void* descriptor);
  void release_block(FabricRequest& request);

  FabricDomain& domain_;
  const size_t index_;
  Counters& counters_;
  std::vector<fi_addr_t> ports_;
  std::vector<std::atomic<uint64_t>> bytes_moved_;
  /// Each entry is a port that has yet to be probed, and its sample.
  std::vector<std::pair<size_t, KeyWindow>> probes_;
  std::byte probed_{};

  std::array<FabricRequest, kQueueDepth> requests_;
  std::array<FabricSlice, kQueueDepth> slices_;
  std::vector<FabricRequest*> idle_requests_;
  std::vector<FabricSlice*> idle_slices_;
  InFlightSlices in_flight_;
  size_t turn_ = 0;
  /// The slice that is partly posted, and the place where it goes on.
  FabricSlice* posting_ = nullptr;
  std::optional<SegmentCursor> cursor_;
  FabricEndpoint endpoint_;
};

}  // namespace towline::libfabric
