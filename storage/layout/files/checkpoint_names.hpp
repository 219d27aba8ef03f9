#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// This header knows how transformers, diffusers and PEFT name the weights in a folder. Checkpoint
// and the hub download use it to choose the files to read, and TargetFolder to choose those to
// replace. It has no shared state, so any thread may call it.

namespace towline {

inline constexpr std::string_view kModelStem = "model";
inline constexpr std::string_view kDiffusersStem = "diffusion_pytorch_model";
inline constexpr std::string_view kAdapterStem = "adapter_model";
inline constexpr std::string_view kDiffusersLoraStem = "pytorch_lora_weights";

/// True if some loader looks for safetensors files of this stem.
bool is_known_stem(std::string_view stem);

enum class WeightsFileKind : uint8_t { kSingle, kShard, kIndex };

/// The parts of a name such as "model.fp16-00001-of-00002.safetensors".
struct WeightsName {
  std::string name;
  std::string stem;
  std::string variant;
  WeightsFileKind kind = WeightsFileKind::kSingle;
  /// For a shard, the number of shards that its name states.
  uint64_t shards = 0;
  /// This is false for a pickle, or for another framework's format.
  bool safetensors = false;

  /// Returns nothing for a file that is not weights, or is hidden.
  static std::optional<WeightsName> parse(std::string_view name);

  /// True if the stem is that of a whole model, in any format.
  bool is_model() const;
  /// Throws InvalidArgumentError if the name is that of one shard among several.
  void refuse_shard(std::string_view path) const;
};

/// Returns those of `names` that are weights files, parsed.
std::vector<WeightsName> weights_among(const std::vector<std::string>& names);

/// True if `config`, the contents of a config.json, was written by diffusers.
bool is_diffusers_config(std::string_view config);
/// True if `folder` has a config.json that diffusers wrote.
bool has_diffusers_config(const std::filesystem::path& folder);

/// The names in a folder, on a disk or on a hub, from which to choose a checkpoint.
struct FolderListing {
  /// The name of the folder in error messages.
  std::string place;
  std::vector<std::string> names;
  /// True if the folder's config.json was written by diffusers.
  bool diffusers = false;

  static FolderListing of(const std::filesystem::path& folder);

  /// Returns the file or index that stands for the folder's checkpoint, or throws with the cause.
  WeightsName choose(std::string_view variant) const;
  /// Throws InvalidArgumentError if the folder holds both an adapter and a model.
  void refuse_adapter_beside_model() const;
  /// Throws InvalidArgumentError if the folder is a diffusers pipeline.
  void refuse_pipeline() const;
  bool holds_model() const;
};

}  // namespace towline
