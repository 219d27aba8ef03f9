#include <algorithm>
#include <numeric>

#include <towline/engine/pool/protocol/extent_map.hpp>

namespace towline::pooling {
namespace {

/// Returns how many places lie between one extent and the next. The step is coprime with the number
/// of places, so each place gets one extent.
uint64_t step_of(const VersionRecord& record) {
  uint64_t step = record.extents() * 618'034 / 1'000'000;
  while (std::gcd(step, record.extents()) != 1) ++step;
  return step;
}

}  // namespace

bool arc_contains(const VersionRecord& record, Arc arc, uint64_t place) {
  return (place + record.extents() - arc.first) % record.extents() < arc.count;
}

std::vector<uint32_t> extents_on(const VersionRecord& record, Arc arc) {
  const uint64_t step = step_of(record);
  std::vector<uint32_t> extents;
  for (uint32_t extent = 0; extent < record.extents(); ++extent) {
    if (arc_contains(record, arc, extent * step % record.extents())) extents.push_back(extent);
  }
  return extents;
}

Region extent_region(const VersionRecord& record, uint64_t extent) {
  const uint64_t start = extent * record.extent_size;
  return {start, std::min(record.extent_size, record.info.nbytes - start)};
}

uint64_t share_size(const VersionRecord& record, Arc arc) {
  const uint64_t last = record.extents() - 1;
  const uint64_t size = arc.count * record.extent_size;
  if (!arc_contains(record, arc, last * step_of(record) % record.extents())) return size;
  return size - record.extent_size + extent_region(record, last).size;
}

void add_in_slot(Plan& plan, const Plan& part, Plan::Side side, const VersionRecord& record,
                 uint64_t extent, uint64_t slot) {
  const uint64_t skipped = (extent - slot) * record.extent_size;
  for (Run run : part.runs()) {
    (side == Plan::Side::kSource ? run.source : run.destination) -= skipped;
    plan.add(run);
  }
}

ExtentMap::ExtentMap(VersionRecord record) : record_(std::move(record)), starts_{0} {
  const uint64_t places = record_.extents();
  std::vector<std::vector<uint32_t>> shares_at(places);
  for (uint32_t share = 0; share < record_.shares.size(); ++share) {
    const Arc arc = record_.shares[share].arc;
    for (uint64_t place = arc.first; place < arc.first + arc.count; ++place) {
      shares_at[place % places].push_back(share);
    }
  }
  const uint64_t step = step_of(record_);
  std::vector<uint32_t> filled(record_.shares.size());
  for (uint64_t extent = 0; extent < places; ++extent) {
    for (const uint32_t share : shares_at[extent * step % places]) {
      replicas_.push_back({share, filled[share]++});
    }
    starts_.push_back(replicas_.size());
  }
}

std::span<const ExtentMap::Replica> ExtentMap::replicas_of(uint64_t extent) const {
  return std::span(replicas_).subspan(starts_[extent], starts_[extent + 1] - starts_[extent]);
}

}  // namespace towline::pooling
