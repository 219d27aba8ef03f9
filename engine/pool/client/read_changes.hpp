#pragma once

#include <towline/engine/pool/changes.hpp>
#include <towline/engine/pool/client/client.hpp>

namespace towline::pooling {

/// Implements `Weights::changes`, on the caller's thread. Each query is cut by extents, and each
/// part goes to a node that holds it. A node that cannot answer makes its queries dense, and the
/// dense read then deals with its loss.
std::vector<ChangeAnswer> read_changes(PeerCache& peers, const ExtentMap& extent_map,
                                       std::span<const ChangeQuery> queries, uint64_t rate);

/// Returns the `nominal_rate` of the slowest of these nodes that answers.
uint64_t slowest_rate(PeerCache& peers, const std::set<std::string>& addresses);

}  // namespace towline::pooling
