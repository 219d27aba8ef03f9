#pragma once

#include <map>
#include <string>
#include <string_view>

#include <towline/common/units.hpp>

// Which files travel with a model's weights. The same rules hold on the way in and on the way out.

namespace towline {

/// The most that one model's files may hold together, since they are kept in memory.
inline constexpr uint64_t kMaxCarriedBytes = 256 * kMiB;

/// Whether `name`, relative to the model's folder, is that of a configuration or tokenizer file.
/// No such name is hidden, or leads out of the folder.
bool is_carried_name(std::string_view name);
/// Whether a subfolder of this name can hold such files.
bool is_carried_folder(std::string_view name);

/// Whether the file `name` goes with the weights of `stem`, in a folder that other weights may
/// share. An adapter's configuration is not the model's, nor the model's the adapter's.
bool goes_with(std::string_view name, std::string_view stem, bool folder_holds_model);

/// Throws FormatError unless `name` is carried, and `contents` is neither a pickle nor a Git LFS
/// pointer.
void check_carried(std::string_view name, std::string_view contents);

/// All that a checkpoint holds besides its tensors. See `Checkpoint` for the members.
struct CheckpointExtras {
  std::string stem;
  std::map<std::string, std::string> metadata;
  std::map<std::string, std::string> files;
};

}  // namespace towline
