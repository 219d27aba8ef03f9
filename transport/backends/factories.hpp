#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

// Each backend's folder defines these functions, and catalog.cpp lists them. `Runtime` and
// `diagnose_host` call them through the catalog, on any thread.

namespace towline::shm {

/// Makes the backend `shm`, for processes on one host. The destination's process does the copying:
/// from a read-only mapping of shared memory if it can, else with `process_vm_readv`, else from a
/// local socket.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Reports whether one process may read another's memory. It forks a child to find out.
Findings check_host(const AgentOptions& options);

}  // namespace towline::shm

namespace towline::tcp {

/// Makes the backend `tcp`, which keeps parallel streams to each peer and uses vectored I/O
/// straight between tensors.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

}  // namespace towline::tcp

namespace towline::verbs {

/// `auto` passes over verbs under a smaller locked-memory limit, because a link would connect and
/// then fail on the first real tensor.
inline constexpr uint64_t kLeastLockedForAuto = kGiB;

/// Makes the backend `verbs`, which does one-sided RDMA on reliable-connected queue pairs, over
/// InfiniBand or RoCE.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Reports every RDMA device, port and GID, and the locked-memory limit.
Findings check_host(const AgentOptions& options);

}  // namespace towline::verbs

namespace towline::ucx {

/// Makes the backend `ucx`, which uses UCP puts and gets on the devices that were asked for and no
/// others.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Reports which version of UCX is installed, if any.
Findings check_host(const AgentOptions& options);

}  // namespace towline::ucx

namespace towline::libfabric {

/// Makes the backend `libfabric`, which does one-sided RMA on reliable-datagram endpoints, over EFA
/// or over sockets.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Reports the host's EFA devices, and whether libfabric offers them. It reports nothing on a host
/// that has none, unless the backend was asked for.
Findings check_host(const AgentOptions& options);

}  // namespace towline::libfabric
