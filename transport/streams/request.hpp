#pragma once

#include <towline/transport/streams/io_list.hpp>
#include <towline/transport/streams/wire.hpp>

namespace towline::streams {

/// One slice as it goes over a stream. Its lists point into it, so it cannot move.
struct Request {
  /// A write that is large enough to gain by it becomes a fetch, if `may_fetch`.
  Request(Slice taken, bool may_fetch);
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  /// Has no job once the request has been detached from the job's memory.
  Slice slice;
  std::shared_ptr<const Lease> lease;
  SliceHeader header{};
  std::pmr::vector<Region> regions{recycler()};
  std::pmr::vector<Region> sources{recycler()};
  Acknowledgement answer = Acknowledgement::kDone;
  IoList outgoing;
  IoList incoming;
};

}  // namespace towline::streams
