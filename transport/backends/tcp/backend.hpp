#pragma once

#include <towline/transport/backend/backend.hpp>

namespace towline::tcp {

/// Persistent parallel streams, with vectored I/O straight between tensors.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

}  // namespace towline::tcp
