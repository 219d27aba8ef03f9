#pragma once

#include <towline/engine/pool/node/change_log.hpp>

// NodeServer answers the requests about changes with these functions, on its workers and job
// threads.

namespace towline::pooling {

/// Adds a publisher's changes to the node's share of a draft, and to its log.
void add_changes(ShareTable& shares, AddChangesRequest request);

/// Has the log compare versions, where it must in order to answer `request`. This can take long.
void prepare_changes(ShareTable& shares, const ReadChangesRequest& request);

/// Picks out of the log the changes that each query's runs copy.
ReadChangesRequest::Reply find_wanted_changes(ShareTable& shares,
                                              const ReadChangesRequest& request);

}  // namespace towline::pooling
