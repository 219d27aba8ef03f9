#pragma once

#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/tensor_set.hpp>

// This file loads the checkpoints that a node serves from its start. PoolNode's constructor calls
// it on the user's thread, before the node listens.

namespace towline::pooling {

/// Describes a version that a node brings along, whole and in its own memory.
struct AdoptedVersion {
  std::string name;
  TensorSet entries;
  /// This many of the first entries are tensors, and the rest are attachments.
  uint64_t tensors = 0;
  /// A version that was read from files has this id on every node that reads the same files.
  std::optional<ContentId> content = {};
  /// For a version that was read from files, this returns true while the files are unchanged.
  std::function<bool()> can_reread = {};
};

/// Reads the checkpoints that a node is started with. If they exceed `capacity` together, it throws
/// ResourceError and reads no tensor.
std::vector<AdoptedVersion> load_checkpoints(
    const std::vector<std::pair<std::string, Checkpoint>>& checkpoints, uint64_t capacity,
    Progress* progress);

}  // namespace towline::pooling
