#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include <towline/common/progress.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>

// This header writes checkpoints. `save_safetensors` and the pool's `Weights::save` call it, and it
// blocks their thread until the files are on disk.

namespace towline {

/// Says where a checkpoint is written, and in which form.
struct CheckpointTarget {
  /// The path names a file if it ends in ".safetensors", and otherwise a folder.
  std::filesystem::path path;
  std::optional<uint64_t> max_shard_size = {};
  std::string variant = {};
};

/// Carries out a plan from the offsets of the tensors' layout to host memory, and waits for that.
using ReadTensors = std::function<void(const Plan&, const Memory& into)>;

/// Writes tensors as `save_safetensors` describes, with their metadata. In a folder it also writes
/// the carried files. It holds only a few tens of MiB of tensors at a time. If the disk lacks the
/// room, it throws ResourceError before it reads any.
void write_checkpoint(const Layout& layout, const ReadTensors& read, const CheckpointExtras& extras,
                      const CheckpointTarget& target, Progress* progress);

}  // namespace towline
