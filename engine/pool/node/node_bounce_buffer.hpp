#pragma once

#include <towline/engine/pool/node/node_context.hpp>

namespace towline::pooling {

/// A node's end of a window (see requests.hpp). Destroying it revokes the grant. One thread at a
/// time.
class NodeBounceBuffer {
 public:
  /// Reads the arguments of a request to open one. `budget` bounds the memory of all windows, and
  /// ResourceError is thrown while it is used up.
  NodeBounceBuffer(NodeContext& node, Quota& budget, BounceBufferSpec spec);

  /// Fills it from the share, and exposes it. Throws ChecksumError if an extent is damaged.
  void open_to_read();
  void open_to_write();
  /// Writes to the share what these runs of the publisher's plan put in it.
  void store(std::span<const Run> runs);

 private:
  NodeContext& node_;
  const BounceBufferSpec spec_;
  HeldCopy copy_;
  uint64_t extent_size_ = 0;
  ResidentMemory buffer_;
};

}  // namespace towline::pooling
