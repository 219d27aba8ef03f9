#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline::shm {

/// Between processes on one host. The destination's process does the copying: from a read-only
/// mapping of shared memory, else with `process_vm_readv`, else from a local socket.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Whether ptrace is allowed, as a child process finds.
Findings check_host(const AgentOptions& options);

}  // namespace towline::shm
