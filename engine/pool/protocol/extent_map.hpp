#pragma once

#include <span>

#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/plan.hpp>

// This file works out where a version's bytes lie. Fetcher and `write_draft` split their transfers
// with it, and a node uses it to copy, save and repair shares. Any thread may call it.
//
// A version is cut into extents of one size, and each extent has a place on a circle. Successive
// extents step round the circle by the golden ratio, so any range of them is spread over the arcs
// as evenly as the whole is. A share is one allocation, which holds the extents of its arc in the
// version's order. An extent's position in a share is its slot.

namespace towline::pooling {

bool arc_contains(const VersionRecord& record, Arc arc, uint64_t place);
/// Returns the extents on `arc`, in the order of their slots.
std::vector<uint32_t> extents_on(const VersionRecord& record, Arc arc);
/// Returns the range of the version's bytes that `extent` covers.
Region extent_region(const VersionRecord& record, uint64_t extent);
uint64_t share_size(const VersionRecord& record, Arc arc);

/// Adds `part` to `plan`. The `side` of `part` lies in `extent`, and its offsets are moved from
/// there to `slot`.
void add_in_slot(Plan& plan, const Plan& part, Plan::Side side, const VersionRecord& record,
                 uint64_t extent, uint64_t slot);

/// Returns a plan that copies one contiguous range.
inline Plan plan_range(uint64_t source, uint64_t destination, uint64_t size) {
  Plan plan;
  plan.add({source, destination, size});
  return plan;
}

/// Maps each extent to the shares and slots that hold it. It is immutable, so threads may share it.
class ExtentMap {
 public:
  struct Replica {
    /// This is an index into the record's shares.
    uint32_t share;
    uint32_t slot;
  };

  explicit ExtentMap(VersionRecord record);

  const VersionRecord& record() const { return record_; }
  /// Returns the extent's replicas in the order of the shares. There may be none.
  std::span<const Replica> replicas_of(uint64_t extent) const;
  /// Returns true if there are more replicas than extents, so that a reader can choose holders.
  bool is_redundant() const { return replicas_.size() > record_.extents(); }

 private:
  VersionRecord record_;
  std::vector<Replica> replicas_;
  /// Entry `i` is where extent `i` starts in `replicas_`. One more entry marks the end.
  std::vector<uint32_t> starts_;
};

}  // namespace towline::pooling
