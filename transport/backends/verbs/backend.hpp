#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline::verbs {

/// Under a smaller locked-memory limit a link would connect, and then fail on the first real
/// tensor.
inline constexpr uint64_t kLeastLockedForAuto = kGiB;

/// One-sided RDMA on reliable-connected queue pairs, over InfiniBand or RoCE.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Every device, port and GID, and the locked-memory limit.
Findings check_host(const AgentOptions& options);

}  // namespace towline::verbs
