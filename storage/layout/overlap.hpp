#pragma once

#include <towline/storage/layout/layout.hpp>

// This header finds which views share bytes. `pack_layout` and the planner call it for aliases. It
// has no state, so any thread may use it.

namespace towline {

/// Sorts the entries at `indices`, none of which is empty, into groups that are linked by common
/// bytes, as `share_bytes` finds them. Each group keeps the order that its members have in
/// `indices`. It compares no pairs, so thousands of interleaved views take little time.
std::vector<std::vector<size_t>> group_by_overlap(const std::vector<Layout::Entry>& entries,
                                                  std::span<const size_t> indices);

}  // namespace towline
