#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/runtime/runtime.hpp>

namespace towline {

class Connection;

/// The initiator's side. The owner has made a lease, so even a lease that fails to parse is
/// released.
std::shared_ptr<const Lease> parse_lease(Connection& connection, std::string_view body);
/// Gives back a lease that was never used. `body` need only reach the end of the grant's id.
void decline_lease(Connection& connection, std::string_view body);

}  // namespace towline
