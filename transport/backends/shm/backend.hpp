#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline::shm {

/// Makes the backend `shm`, for processes on one host. The destination's process does the copying:
/// from a read-only mapping of shared memory if it can, else with `process_vm_readv`, else from a
/// local socket. `Runtime` calls this through the catalog, on any thread.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Reports whether one process may read another's memory. It forks a child to find out.
Findings check_host(const AgentOptions& options);

}  // namespace towline::shm
