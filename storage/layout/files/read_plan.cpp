#include <towline/common/error.hpp>
#include <towline/common/parallel.hpp>
#include <towline/common/wait.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/files/read_plan.hpp>
#include <towline/storage/layout/ring_pipeline.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

/// A piece of at least this size is worth a read of its own.
constexpr uint64_t kLargePiece = 16 * kKiB;
/// At most this many bytes are read into host memory at a time.
constexpr uint64_t kHostWindow = 16 * kMiB;

/// Returns the parts of the source that a plan needs, including the gaps that are cheaper to read
/// than to skip.
std::vector<Region> regions_to_read(const Plan& plan) {
  std::vector<Region> regions;
  for (const Run& run : plan.runs()) {
    if (run.size < kLargePiece) {
      regions.push_back({run.source, (run.count - 1) * run.source_stride + run.size});
      continue;
    }
    for (uint64_t index = 0; index < run.count; ++index) {
      regions.push_back({run.source + index * run.source_stride, run.size});
    }
  }
  return merge_regions(std::move(regions), page_size());
}

class PlanReader {
 public:
  PlanReader(const ReadAt& source, const Memory& into, const std::atomic<bool>& cancelled,
             Progress* progress)
      : source_(source), into_(into), cancelled_(cancelled), progress_(progress) {}

  void read_to_host(const Plan& plan) const {
    Plan large;
    Plan small;
    for (const Run& run : plan.runs()) (run.size < kLargePiece ? small : large).add(run);
    read_in_place(large);
    for (const auto& [window, part] : small.split(Plan::Side::kSource, kHostWindow)) {
      const std::vector<Region> regions = regions_to_read(part);
      const uint64_t size = regions.back().end() - regions.front().start;
      // This avoids Allocation::create, which would map and clear whole pages for a few small
      // tensors.
      const std::shared_ptr<std::byte[]> bytes(new std::byte[size]);
      const Memory scratch(std::make_shared<Allocation>(bytes.get(), size, bytes));
      copy_now(stage(part, regions, scratch, 0), scratch, into_);
      count(part.nbytes());
    }
  }

  /// Several threads each run a ring, since one reads at a fraction of a bus's rate.
  void read_to_device(const Plan& plan) const {
    std::vector<Plan> parts;
    for (auto& [chunk, part] : plan.split(Plan::Side::kSource, kChunkBytes)) {
      parts.push_back(std::move(part));
    }
    std::atomic<size_t> taken = 0;
    run_in_parallel(threads_to_copy(plan.nbytes()), [&](const std::atomic<bool>& failed) {
      const Memory ring = borrow_ring(*into_.devices().front());
      CopyQueue queue;
      const auto read_part = [&](Region slot) -> std::optional<FilledSlot> {
        const size_t next = taken++;
        if (next >= parts.size() || failed) return std::nullopt;
        return FilledSlot{stage(parts[next], regions_to_read(parts[next]), ring, slot.start)};
      };
      run_ring_pipeline(read_part, [&](const Plan& scatter) {
        count(scatter.nbytes());
        return queue.copy(scatter, ring, into_);
      });
    });
  }

 private:
  void read_in_place(const Plan& plan) const {
    Memory::Locator writer(into_);
    for (Plan::Cursor cursor(plan); !cursor.done();) {
      const Piece piece = cursor.piece();
      const std::span room = writer.at(piece.destination);
      const uint64_t size = std::min({piece.size, room.size(), kHostWindow});
      read(piece.source, room.first(size));
      cursor.advance(size);
      count(size);
    }
  }

  /// Reads `regions` into `scratch` from `offset` on, as far apart as they are in the source.
  /// Returns `part` as a copy from there.
  Plan stage(const Plan& part, const std::vector<Region>& regions, const Memory& scratch,
             uint64_t offset) const {
    const uint64_t first = regions.front().start;
    std::byte* const start = scratch.spans()[0].data + offset;
    for (const Region& region : regions) {
      read(region.start, {start + (region.start - first), region.size});
    }
    Plan staged;
    for (Run run : part.runs()) {
      run.source = run.source - first + offset;
      staged.add(run);
    }
    return staged;
  }

  void read(uint64_t offset, std::span<std::byte> bytes) const {
    heed_interrupts();
    if (cancelled_) throw CancelledError("it was cancelled");
    source_(offset, bytes);
  }

  void count(uint64_t bytes) const {
    if (progress_ != nullptr) progress_->done += bytes;
  }

  const ReadAt& source_;
  const Memory& into_;
  const std::atomic<bool>& cancelled_;
  Progress* progress_;
};

}  // namespace

void read_plan(const Plan& plan, const ReadAt& source, const Memory& into,
               const std::atomic<bool>& cancelled, Progress* progress) {
  if (progress != nullptr) progress->total += plan.nbytes();
  const PlanReader reader(source, into, cancelled, progress);
  into.on_device() ? reader.read_to_device(plan) : reader.read_to_host(plan);
}

}  // namespace towline
