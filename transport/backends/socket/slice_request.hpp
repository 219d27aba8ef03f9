#pragma once

#include <towline/transport/backends/socket/io_list.hpp>
#include <towline/transport/backends/socket/wire.hpp>

namespace towline::sockets {

/// One slice as it goes over a stream. Its lists point into it, so it cannot move.
struct SliceRequest {
  /// Where it gains by it, a write becomes a fetch and a read a borrow, if they may.
  SliceRequest(Slice taken, bool may_fetch, bool may_splice);
  /// Asks the owner to vouch for a slice that was borrowed, and has arrived.
  explicit SliceRequest(Slice spliced);
  SliceRequest(const SliceRequest&) = delete;
  SliceRequest& operator=(const SliceRequest&) = delete;

  /// Has no job once the request has been detached from the job's memory.
  Slice slice;
  std::shared_ptr<const Lease> lease;
  /// Set when a write has been detached, and so may land after its transfer has ended.
  std::shared_ptr<const void> stray;
  SliceHeader header{};
  std::pmr::vector<Region> regions{recycler()};
  std::pmr::vector<Region> sources{recycler()};
  Acknowledgement answer = Acknowledgement::kDone;
  IoList outgoing;
  IoList incoming;
};

}  // namespace towline::sockets
