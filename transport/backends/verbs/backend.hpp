#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline::verbs {

/// `auto` passes over verbs under a smaller locked-memory limit, because a link would connect and
/// then fail on the first real tensor.
inline constexpr uint64_t kLeastLockedForAuto = kGiB;

/// Makes the backend `verbs`, which does one-sided RDMA on reliable-connected queue pairs, over
/// InfiniBand or RoCE. `Runtime` calls this through the catalog, on any thread.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Reports every RDMA device, port and GID, and the locked-memory limit.
Findings check_host(const AgentOptions& options);

}  // namespace towline::verbs
