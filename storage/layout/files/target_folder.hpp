#pragma once

#include <set>

#include <towline/storage/layout/files/checkpoint_names.hpp>
#include <towline/storage/layout/files/checkpoint_writer.hpp>

namespace towline {

/// Decides what a checkpoint's files are called in a folder, and which of the folder's files they
/// replace. `write_checkpoint` makes one for each save, and uses it on its caller's thread only.
class TargetFolder {
 public:
  /// Looks at the folder, which need not exist. Throws InvalidArgumentError if no loader would find
  /// the checkpoint there.
  TargetFolder(const CheckpointTarget& target, const Layout& layout,
               const CheckpointExtras& extras);

  /// These return the names that `save_pretrained` would give to `count` files, and to their index.
  std::vector<std::string> weights_names(size_t count) const;
  std::string index_name() const;

  /// True if this carried file is to be written. An adapter does not replace its base model's
  /// configuration.
  bool takes(std::string_view file) const;
  /// Returns one of the weights files that are being replaced, if there are any.
  std::optional<std::filesystem::path> old_weights() const;

  /// Removes the old indexes, which must never join old shards to new ones.
  void remove_old_indexes() const;
  /// Removes the old weights that are not among `written`.
  void remove_old_weights(const std::set<std::string>& written) const;
  /// Logs a warning that names the model's files that stay: other variants, other formats, and
  /// files that the checkpoint lacks. They may be the only copy, so they are not removed.
  void warn_of_old_files(const std::set<std::string>& written) const;

 private:
  std::string_view choose_stem(const Layout& layout, const CheckpointExtras& extras) const;
  /// Returns the folder's existing file or index with that stem and the target's variant, or null.
  const WeightsName* find(std::string_view stem) const;
  bool is_replaced(const WeightsName& weights) const;

  std::filesystem::path path_;
  std::string variant_;
  FolderListing listing_;
  std::vector<WeightsName> old_;
  std::string_view stem_;
  /// True if the checkpoint is a model with a config.json of its own.
  bool replaces_config_ = false;
  /// True if the checkpoint replaces the weights of both transformers and diffusers, and not only
  /// those of its own stem.
  bool replaces_other_library_ = false;
};

}  // namespace towline
