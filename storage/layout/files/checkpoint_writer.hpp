#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include <towline/common/progress.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {

/// Where a checkpoint goes.
struct CheckpointTarget {
  /// A file if it ends in ".safetensors", and otherwise a folder.
  std::filesystem::path path;
  std::optional<uint64_t> max_shard_size = {};
  std::string variant = {};
};

/// Carries out a plan from the offsets of the tensors' layout to host memory, and waits for that.
using ReadTensors = std::function<void(const Plan&, const Memory& into)>;

/// Writes tensors as `save_safetensors` describes, with their metadata, and in a folder with their
/// files. It holds a few tens of MiB of them at a time. If the disk lacks the room, it throws
/// ResourceError and reads none.
void write_checkpoint(const Layout& layout, const ReadTensors& read, const CheckpointExtras& extras,
                      const CheckpointTarget& target, Progress* progress);

}  // namespace towline
