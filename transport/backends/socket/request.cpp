#include <towline/transport/backends/socket/request.hpp>

namespace towline::sockets {
namespace {

// Below this the stream's two copies cost less than a fetch's three system calls.
constexpr uint64_t kLeastFetched = 32 * kKiB;

static_assert(SliceLimits{}.max_pieces <= SliceHeader::kMaxRegions);

}  // namespace

Request::Request(Slice taken, bool may_fetch, bool may_borrow)
    : slice(std::move(taken)), lease(slice.job->lease()) {
  for (SegmentCursor walker(slice); !walker.done();) {
    const auto [local, remote] = walker.step();
    append_region(regions, {remote, local.size()});
    append_region(sources, {reinterpret_cast<uintptr_t>(local.data()), local.size()});
    walker.advance(local.size());
  }
  header = {lease->grant, slice.job->batch().reads() ? Verb::kRead : Verb::kWrite, 0,
            static_cast<uint32_t>(regions.size() - 1), regions.front()};
  outgoing.append(&header, sizeof header);
  outgoing.append(regions.data() + 1, header.more * sizeof(Region));
  if (header.verb == Verb::kWrite) {
    incoming.append(&answer, sizeof answer);
    if (may_fetch && slice.bytes >= kLeastFetched && sources.size() <= SliceHeader::kMaxRegions) {
      header.verb = Verb::kFetch;
      header.sources = static_cast<uint16_t>(sources.size());
      outgoing.append(sources.data(), sources.size() * sizeof(Region));
      return;
    }
  }
  IoList& data = header.verb == Verb::kRead ? incoming : outgoing;
  for (const Region& local : sources) data.append(local.pointer(), local.size);
  // Vouching takes a round trip more, which an urgent slice cannot spare.
  if (header.verb == Verb::kRead && may_borrow && !slice.urgent) header.verb = Verb::kBorrow;
}

Request::Request(Slice borrowed)
    : slice(std::move(borrowed)),
      lease(slice.job->lease()),
      header{lease->grant, Verb::kVouch, 0, 0, {}} {
  outgoing.append(&header, sizeof header);
  incoming.append(&answer, sizeof answer);
}

}  // namespace towline::sockets
