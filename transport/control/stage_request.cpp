#include <towline/common/codec.hpp>
#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/control/stage_request.hpp>

namespace towline {

std::string StageRequest::serialize() const {
  Encoder out;
  out.put(grant).put(direction);
  for (const Run& run : plan.runs()) out.put(run);
  return out.take();
}

StageRequest StageRequest::parse(std::string_view bytes) {
  Decoder in(bytes);
  StageRequest request{in.get<GrantId>(), in.get<Direction>(), {}};
  if (request.direction > Direction::kWrite) throw FormatError("a chunk is read or written");
  for (size_t runs = 0; !in.empty(); ++runs) {
    const auto run = in.get<Run>();
    const uint64_t room = kChunkBytes - request.plan.nbytes();
    if (runs == Chunk::kMaxRuns || run.size == 0 || run.count > room / run.size) {
      throw FormatError("a chunk has at most ", Chunk::kMaxRuns, " runs and ",
                        format_bytes(kChunkBytes));
    }
    request.plan.add(run);
  }
  return request;
}

void StageRequest::check(const TargetLease& lent, const TargetLease* ring) const {
  const bool reads = direction == Direction::kRead;
  if (ring == nullptr || !lent.may_be_staged()) {
    throw AccessError("a chunk needs a ring, and a grant that is on a GPU or has gaps");
  }
  if (!reads && !lent.writable) throw AccessError("the grant is read-only");
  if (!plan.fits((reads ? lent : *ring).memory.size(), (reads ? *ring : lent).memory.size())) {
    throw AccessError("a chunk lies outside the grant or the ring");
  }
  Footprint::Checker footprint(lent.footprint.get());
  for (const Run& run : plan.runs()) {
    if (!footprint.holds({reads ? run.source : run.destination, run.size}, run.count,
                         reads ? run.source_stride : run.destination_stride)) {
      throw AccessError("a chunk lies outside the grant's elements");
    }
  }
}

}  // namespace towline
