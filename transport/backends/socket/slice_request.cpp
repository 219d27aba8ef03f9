#include <towline/transport/backends/socket/slice_request.hpp>

namespace towline::sockets {
namespace {

// Below this the stream's two copies cost less than a fetch's three system calls.
constexpr uint64_t kLeastFetched = 32 * kKiB;

static_assert(SliceLimits{}.max_pieces <= SliceHeader::kMaxRegions);

}  // namespace

SliceRequest::SliceRequest(Slice taken, bool may_fetch, bool may_splice)
    : slice(std::move(taken)), lease(slice.job->lease()) {
  for (SegmentCursor cursor(slice); !cursor.done();) {
    const auto [local, remote] = cursor.step();
    append_region(regions, {remote, local.size()});
    append_region(sources, {reinterpret_cast<uintptr_t>(local.data()), local.size()});
    cursor.advance(local.size());
  }
  header = {lease->grant, slice.job->batch().reads() ? kRead : kWrite, 0,
            static_cast<uint32_t>(regions.size() - 1), regions.front()};
  outgoing.append(&header, sizeof header);
  outgoing.append(regions.data() + 1, header.more * sizeof(Region));
  if (header.opcode == kWrite) {
    incoming.append(&answer, sizeof answer);
    if (may_fetch && slice.bytes >= kLeastFetched && sources.size() <= SliceHeader::kMaxRegions) {
      header.opcode = kFetch;
      header.sources = static_cast<uint16_t>(sources.size());
      outgoing.append(sources.data(), sources.size() * sizeof(Region));
      return;
    }
  }
  IoList& data = header.opcode == kRead ? incoming : outgoing;
  for (const Region& local : sources) data.append(local.pointer(), local.size);
  // Confirming the lease takes one more round trip, which an urgent slice cannot spare.
  if (header.opcode == kRead && may_splice && !slice.urgent) header.opcode = kSplicedRead;
}

SliceRequest::SliceRequest(Slice spliced)
    : slice(std::move(spliced)),
      lease(slice.job->lease()),
      header{lease->grant, kConfirmLease, 0, 0, {}} {
  outgoing.append(&header, sizeof header);
  incoming.append(&answer, sizeof answer);
}

}  // namespace towline::sockets
