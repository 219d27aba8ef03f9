#pragma once

#include <towline/transport/backend/backend.hpp>

namespace towline::tcp {

/// Makes the backend `tcp`, which keeps parallel streams to each peer and uses vectored I/O
/// straight between tensors. `Runtime` calls this through the catalog, on any thread.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

}  // namespace towline::tcp
