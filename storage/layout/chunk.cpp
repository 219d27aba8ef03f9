#include <towline/storage/layout/chunk.hpp>

namespace towline {
namespace {

Run as_one_piece_if_dense(const Run& run) {
  if (run.source_stride != run.size || run.destination_stride != run.size) return run;
  return {run.source, run.destination, run.size * run.count};
}

}  // namespace

Chunk::Chunk(Plan::Cursor& cursor, Region slot) : bytes{slot.start, 0} {
  for (size_t runs = 0; runs < kMaxRuns && !cursor.done() && bytes.size < slot.size; ++runs) {
    const Run run = cursor.take(slot.size - bytes.size);
    gather.add(as_one_piece_if_dense(
        {run.source, bytes.end(), run.size, run.count, run.source_stride, run.size}));
    scatter.add(as_one_piece_if_dense(
        {bytes.end(), run.destination, run.size, run.count, run.size, run.destination_stride}));
    bytes.size += run.size * run.count;
  }
}

}  // namespace towline
