#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline::ucx {

/// Makes the backend `ucx`, which uses UCP puts and gets on the devices that were asked for and no
/// others. `Runtime` calls this through the catalog, on any thread.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Reports which version of UCX is installed, if any.
Findings check_host(const AgentOptions& options);

}  // namespace towline::ucx
