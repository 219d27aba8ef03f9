#pragma once

#include <towline/engine/pool/protocol/record.hpp>

// What a pool's clients ask of its nodes, through `Peer::call`. A request is `kFormat`, a Verb and
// its arguments. Tensors never travel here: the node exposes a grant, and the transport moves them.

namespace towline::pooling {

inline constexpr std::string_view kNodeService = "pool-node";

/// Append only.
enum class Verb : uint8_t {
  kSweep,    ///< -> capacity, free bytes. Answered once what nobody wants has been freed.
  kReserve,  ///< Record, layout. The node's share becomes a writable grant.
  kSeal,     ///< Content. The grant becomes read-only.
  kLayout,   ///< Content -> layout.
  kGather,   ///< Record -> the grant on a whole copy in shared memory, once the node has one.
};

inline Encoder node_request(Verb verb) { return std::move(versioned().put(verb)); }

}  // namespace towline::pooling
