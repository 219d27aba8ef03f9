#pragma once

#include <towline/engine/pool/node/share_file.hpp>

namespace towline::pooling {

/// The folder in which a node keeps its state through a restart. It is locked while this lives.
/// Any thread may use it.
class DataFolder {
 public:
  /// Changes whenever older builds would misread the folder.
  static constexpr int kFolderFormat = 1;

  /// The folder of a node that listens there and was given none. Empty for port 0.
  static std::filesystem::path default_path(const std::string& listen);

  /// Makes the folder if it is missing. `capacity` bounds the shares in it, by default to the
  /// lesser of `memory_capacity` and half the room that they could have. Throws ResourceError if
  /// another node has the folder, and MismatchError if it is of another format.
  DataFolder(const std::filesystem::path& path, std::optional<uint64_t> capacity,
             uint64_t memory_capacity);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path directory_file() const { return path_ / "directory.sqlite"; }

  Quota& quota() { return quota_; }
  /// Whether the node was given the quota's capacity, which is otherwise only a default.
  bool has_given_capacity() const { return has_given_capacity_; }
  /// As the quota has it, but with no more capacity than the disk has room for.
  QuotaUsage room() const;

  /// Calls `visit` for each share that earlier runs left. Call it once.
  void open_shares(const std::function<void(ShareFileHeader, std::shared_ptr<ShareFile>)>& visit);
  std::shared_ptr<ShareFile> create_share(ShareFileHeader header, Quota::ChargePtr charge) const;

  /// The number under which a checkpoint that was given to the node was last listed, or 0.
  uint64_t served_number(ContentId content) const;
  void note_served(ContentId content, uint64_t number) const;

 private:
  const std::filesystem::path path_;
  const Descriptor lock_;
  const bool has_given_capacity_;
  Quota quota_;
};

}  // namespace towline::pooling
