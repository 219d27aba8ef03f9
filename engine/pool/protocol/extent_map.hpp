#pragma once

#include <span>

#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/plan.hpp>

// Where a version's bytes lie. The extents step round the circle by the golden ratio, so any range
// of them is spread over the arcs as evenly as the whole is. A share is one allocation, which holds
// the extents of its arc in the version's order. An extent's position in it is its slot.

namespace towline::pooling {

bool arc_contains(const VersionRecord& record, Arc arc, uint64_t place);
/// The extents on `arc`, by slot.
std::vector<uint32_t> extents_on(const VersionRecord& record, Arc arc);
/// The bytes of the version that are `extent`.
Region extent_region(const VersionRecord& record, uint64_t extent);
uint64_t share_size(const VersionRecord& record, Arc arc);

/// Adds to `plan` a part whose `side` lies in `extent`, with that side moved to the offsets of
/// `slot`.
void add_in_slot(Plan& plan, const Plan& part, Plan::Side side, const VersionRecord& record,
                 uint64_t extent, uint64_t slot);

/// Returns a plan that copies one contiguous range.
inline Plan plan_range(uint64_t source, uint64_t destination, uint64_t size) {
  Plan plan;
  plan.add({source, destination, size});
  return plan;
}

/// The shares and slots of each extent, worked out from a record.
class ExtentMap {
 public:
  struct Replica {
    /// An index into the record's shares.
    uint32_t share;
    uint32_t slot;
  };

  explicit ExtentMap(VersionRecord record);

  const VersionRecord& record() const { return record_; }
  /// In the order of the shares. There may be none.
  std::span<const Replica> replicas_of(uint64_t extent) const;
  /// Whether any extent has more than one replica.
  bool is_redundant() const { return replicas_.size() > record_.extents(); }

 private:
  VersionRecord record_;
  std::vector<Replica> replicas_;
  /// Where each extent's replicas start, and then their number.
  std::vector<uint32_t> starts_;
};

}  // namespace towline::pooling
