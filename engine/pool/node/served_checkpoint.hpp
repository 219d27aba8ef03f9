#pragma once

#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/tensor_set.hpp>

namespace towline::pooling {

/// A version that a node brings along, whole and in its own memory.
struct AdoptedVersion {
  std::string name;
  TensorSet entries;
  /// How many of the first entries are tensors.
  uint64_t tensors = 0;
  /// For one that was read from files: what it is called by every node that reads the same.
  std::optional<ContentId> content = {};
  /// For such a one: whether the files are still as they were.
  std::function<bool()> can_reread = {};
};

/// Reads the checkpoints that a node is started with. If they exceed `capacity` together, it throws
/// ResourceError and reads no tensor.
std::vector<AdoptedVersion> load_checkpoints(
    const std::vector<std::pair<std::string, Checkpoint>>& checkpoints, uint64_t capacity,
    Progress* progress);

}  // namespace towline::pooling
