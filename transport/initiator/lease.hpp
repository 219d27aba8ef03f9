#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/runtime/runtime.hpp>

// These functions take in the target's LeaseReply at the initiator. Connection calls them for a
// grant, and Staging for the target's ring, both on the control thread.

namespace towline {

class Connection;

/// Returns a lease that sends its release when the last reference is dropped. The target already
/// counts the lease, so it is released even if it fails to parse.
std::shared_ptr<const Lease> parse_lease(Connection& connection, std::string_view body);
/// Releases a lease that was never used. `body` need only reach the end of the grant's id.
void decline_lease(Connection& connection, std::string_view body);

}  // namespace towline
