#include <towline/common/codec.hpp>
#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/staging/stage_request.hpp>

namespace towline {
namespace {

bool lies_within(const Memory& memory, const Run& run, uint64_t start, uint64_t stride) {
  return memory.holds({start, run.size}) &&
         (run.count == 1 || stride <= (memory.size() - start - run.size) / (run.count - 1));
}

}  // namespace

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

void StageRequest::check(const Loan& lent, const Loan* ring) const {
  const bool reads = direction == Direction::kRead;
  if (ring == nullptr || !lent.memory.on_device()) {
    throw AccessError("a chunk needs a ring, and a grant on a GPU");
  }
  if (!reads && !lent.writable) throw AccessError("the grant is read-only");
  for (const Run& run : plan.runs()) {
    if (!lies_within(reads ? lent.memory : ring->memory, run, run.source, run.source_stride) ||
        !lies_within(reads ? ring->memory : lent.memory, run, run.destination,
                     run.destination_stride)) {
      throw AccessError("a chunk lies outside the grant or the ring");
    }
  }
}

}  // namespace towline
