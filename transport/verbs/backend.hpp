#pragma once

#include <towline/transport/backend.hpp>

namespace towline::verbs {

/// One-sided RDMA on reliable-connected queue pairs, over InfiniBand or RoCE.
std::unique_ptr<Backend> make_backend(const AgentOptions& options, Counters& counters);

}  // namespace towline::verbs
