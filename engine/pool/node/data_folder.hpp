#pragma once

#include <towline/engine/pool/node/share_file.hpp>

namespace towline::pooling {

/// Manages the folder in which a node keeps its share files and other state through a restart. The
/// folder is locked while this object lives. NodeContext owns it. PoolNode opens the shares in it
/// as the node starts, and NodeServer, `copy_share` and `save_share` create share files in it. Any
/// thread may use it.
class DataFolder {
 public:
  /// This number changes whenever older builds would misread the folder.
  static constexpr int kFolderFormat = 1;

  /// Returns the default folder of a node that listens at `listen`. The path is empty for port 0.
  static std::filesystem::path default_path(const std::string& listen);

  /// Makes the folder if it is missing. `capacity` bounds the shares in it, by default to the
  /// lesser of `memory_capacity` and half the room that they could have. Throws ResourceError if
  /// another node has the folder, and MismatchError if it is of another format.
  DataFolder(const std::filesystem::path& path, std::optional<uint64_t> capacity,
             uint64_t memory_capacity);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path directory_file() const { return path_ / "directory.sqlite"; }

  Quota& quota() { return quota_; }
  /// Returns true if the user chose the quota's capacity, and false if it is the default.
  bool has_given_capacity() const { return has_given_capacity_; }
  /// Returns the quota's usage, with no more capacity than the disk has room for.
  QuotaUsage room() const;

  /// Calls `visit` for each share that earlier runs left. Call it once.
  void open_shares(const std::function<void(ShareFileHeader, std::shared_ptr<ShareFile>)>& visit);
  std::shared_ptr<ShareFile> create_share(ShareFileHeader header, Quota::ChargePtr charge) const;

  /// Returns the number under which a checkpoint that the node serves was last listed, or 0.
  uint64_t served_number(ContentId content) const;
  void note_served(ContentId content, uint64_t number) const;

 private:
  const std::filesystem::path path_;
  const Descriptor lock_;
  const bool has_given_capacity_;
  Quota quota_;
};

}  // namespace towline::pooling
