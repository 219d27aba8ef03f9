#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline::ucx {

/// UCP puts and gets, on the devices that were asked for and no others.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

/// Which UCX is installed.
Findings check_host(const AgentOptions& options);

}  // namespace towline::ucx
