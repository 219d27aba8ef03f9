#pragma once

#include <towline/engine/base/pool_format.hpp>
#include <towline/transport/rpc/interface.hpp>

// These are the messages between readers that fan a version out to each other. Mirrors sends them
// on the thread that calls `Weights::fan_out`, and its service answers on the agent's workers.

namespace towline::pooling {

/// Says where a reader serves its mirror. The directory keeps one for each member of a swarm.
struct MirrorAddress {
  FormatHeader header;
  std::string agent;
  std::string service;
  std::string grant;
};

/// Asks a reader to reply once a chunk has landed in the mirror that it exposes as `grant`.
struct AwaitChunkRequest {
  using Reply = rpc::NoReply;
  std::string grant;
  uint64_t chunk = 0;
};

using MirrorApi = rpc::Interface<FormatHeader, AwaitChunkRequest>;

}  // namespace towline::pooling
