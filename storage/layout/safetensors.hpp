#pragma once

#include <filesystem>
#include <optional>

#include <towline/common/progress.hpp>
#include <towline/storage/layout/tensor_set.hpp>

namespace towline {

/// Reads a safetensors file, a shard index, or a folder that holds either, into one allocation.
/// Throws NotFoundError or FormatError, naming the file and the cause.
TensorSet load_safetensors(const std::filesystem::path& path, Location location = {},
                           Progress* progress = nullptr);

/// Writes one file when `path` ends in ".safetensors". Any other path is a folder, which gets
/// "model.safetensors", or shards of at most `max_shard_size` bytes and their index; a checkpoint
/// of those names that is already there is replaced. Where the folder holds a diffusers model or an
/// adapter with these tensors' names, that is replaced instead, under its own name. No file appears
/// until all are written, and each keeps the mode of what it replaces.
///
/// Every name is written in full, so that any reader finds it. Names that are one tensor are noted
/// in the metadata, and `load_safetensors` ties them again.
void save_safetensors(const TensorSet& tensors, const std::filesystem::path& path,
                      std::optional<uint64_t> max_shard_size = std::nullopt,
                      Progress* progress = nullptr);

}  // namespace towline
