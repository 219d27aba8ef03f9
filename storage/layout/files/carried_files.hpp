#pragma once

#include <map>
#include <string>
#include <string_view>

#include <towline/common/units.hpp>

// These rules say which files are carried with a model's weights. Checkpoint, the checkpoint
// writer, the pool and the hub download all apply them, so the same rules hold on the way in and on
// the way out. Any thread may call them.

namespace towline {

/// One model's carried files may total this many bytes at most, since they are kept in memory.
inline constexpr uint64_t kMaxCarriedBytes = 256 * kMiB;

/// True if `name`, relative to the model's folder, is that of a configuration or tokenizer file. No
/// such name is hidden, or leads out of the folder.
bool is_carried_name(std::string_view name);
/// True if a subfolder of this name can hold carried files.
bool is_carried_folder(std::string_view name);

/// True if the file `name` belongs with the weights of `stem`, in a folder that other weights may
/// share. An adapter and a model in one folder each keep only their own configuration.
bool goes_with(std::string_view name, std::string_view stem, bool folder_holds_model);

/// Throws FormatError unless `name` is carried, and `contents` is neither a pickle nor a Git LFS
/// pointer.
void check_carried(std::string_view name, std::string_view contents);

/// Everything that a checkpoint holds besides its tensors. `Checkpoint` describes each field.
struct CheckpointExtras {
  std::string stem;
  std::map<std::string, std::string> metadata;
  std::map<std::string, std::string> files;
};

}  // namespace towline
