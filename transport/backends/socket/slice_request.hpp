#pragma once

#include <towline/transport/backends/socket/io_list.hpp>
#include <towline/transport/backends/socket/wire.hpp>

namespace towline::sockets {

/// The request for one slice, and the buffers for its answer. `Requester` keeps one for each slice
/// in flight, on its lane. The I/O lists point into the request, so it cannot be moved.
struct SliceRequest {
  /// Makes a read or a write. Where that is allowed and faster, a write becomes a fetch, and a read
  /// becomes a spliced read. socket/wire.hpp defines both terms.
  SliceRequest(Slice taken, bool may_fetch, bool may_splice);
  /// Makes the request that confirms the lease, for a spliced read that has arrived.
  explicit SliceRequest(Slice spliced);
  SliceRequest(const SliceRequest&) = delete;
  SliceRequest& operator=(const SliceRequest&) = delete;

  /// The slice has no job once the request has been detached from the job's memory.
  Slice slice;
  std::shared_ptr<const Lease> lease;
  /// This `StrayWrites` token is set when a write has been detached, and so may land after its
  /// transfer has ended.
  std::shared_ptr<const void> stray;
  SliceHeader header{};
  std::pmr::vector<Region> regions{recycler()};
  std::pmr::vector<Region> sources{recycler()};
  Acknowledgement answer = Acknowledgement::kDone;
  IoList outgoing;
  IoList incoming;
};

}  // namespace towline::sockets
