#pragma once

#include <towline/engine/pool/node/node_context.hpp>

namespace towline::pooling {

/// Implements the node's side of a bounce buffer (see requests.hpp). NodeServer makes one on an
/// agent's worker, and fills or stores it in a disk job. One thread at a time may use it.
/// Destroying it revokes the grant.
class NodeBounceBuffer {
 public:
  /// Checks `spec`, and allocates the buffer. `budget` bounds the memory of all bounce buffers, and
  /// this throws ResourceError while it is used up.
  NodeBounceBuffer(NodeContext& node, Quota& budget, BounceBufferSpec spec);

  /// Fills the buffer from the share, and exposes it. Throws ChecksumError if an extent is damaged.
  void open_to_read();
  /// Exposes the buffer as writable. The share must be an unsealed one that is on disk only.
  void open_to_write();
  /// Revokes the grant, and writes to the share's file what the publisher's `runs` put in the
  /// buffer.
  void store(std::span<const Run> runs);

 private:
  NodeContext& node_;
  const BounceBufferSpec spec_;
  HeldCopy copy_;
  uint64_t extent_size_ = 0;
  ResidentMemory buffer_;
};

}  // namespace towline::pooling
