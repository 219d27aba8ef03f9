#pragma once

#include <set>

#include <towline/storage/layout/files/checkpoint_names.hpp>
#include <towline/storage/layout/files/checkpoint_writer.hpp>

namespace towline {

/// What a checkpoint's files are called in a folder, and which files there they replace.
class TargetFolder {
 public:
  /// Looks at the folder, which need not exist. Throws InvalidArgumentError if no loader would find
  /// the checkpoint there.
  TargetFolder(const CheckpointTarget& target, const Layout& layout,
               const CheckpointExtras& extras);

  /// The names that `save_pretrained` would give to `count` files, and to their index.
  std::vector<std::string> weights_names(size_t count) const;
  std::string index_name() const;

  /// Whether a carried file is written. An adapter does not replace its base's configuration.
  bool takes(std::string_view file) const;
  /// One of the files of the weights that are replaced, if there are any.
  std::optional<std::filesystem::path> old_weights() const;

  /// Removes the old indexes, which must never join old shards to new ones.
  void remove_old_indexes() const;
  /// Removes the old weights that are not among `written`.
  void remove_old_weights(const std::set<std::string>& written) const;
  /// Names the model's files that stay: other variants, other formats, and files that the
  /// checkpoint lacks. They may be the only copy, so they are not removed.
  void warn_of_old_files(const std::set<std::string>& written) const;

 private:
  std::string_view choose_stem(const Layout& layout, const CheckpointExtras& extras) const;
  /// The file or index of the weights of that stem, or null.
  const WeightsName* find(std::string_view stem) const;
  bool is_replaced(const WeightsName& weights) const;

  std::filesystem::path path_;
  std::string variant_;
  FolderListing listing_;
  std::vector<WeightsName> old_;
  std::string_view stem_;
  /// Whether the checkpoint is a model with a config.json of its own.
  bool replaces_config_ = false;
  /// Whether it also replaces the weights under the other library's name.
  bool replaces_other_library_ = false;
};

}  // namespace towline
