#pragma once

#include <towline/common/file.hpp>
#include <towline/storage/layout/files/safetensors_header.hpp>

namespace towline {

/// One open safetensors file, whose header has been checked. A Checkpoint holds one for each of its
/// files. Any thread may use it, and reads block on the disk.
class ShardFile {
 public:
  /// Throws NotFoundError or FormatError, naming the file and the cause.
  explicit ShardFile(const std::filesystem::path& path);

  /// The layout's offsets count from the start of the data, as those of `read` do.
  const Layout& layout() const { return layout_; }
  const std::map<std::string, std::string>& ties() const { return ties_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  void read(uint64_t offset, std::span<std::byte> into) const { file_.read(data_ + offset, into); }
  void read_directly(uint64_t offset, std::span<std::byte> into) const {
    file_.read_directly(data_ + offset, into);
  }
  std::string read(uint64_t offset, uint64_t size) const {
    return file_.read(data_ + offset, size);
  }

 private:
  SafetensorsHeader read_header();

  InputFile file_;
  uint64_t data_ = 0;
  Layout layout_;
  std::map<std::string, std::string> ties_;
  std::map<std::string, std::string> metadata_;
};

/// Reads a shard index. Throws NotFoundError or FormatError, naming the file and the cause.
ShardIndex read_shard_index(const std::filesystem::path& path);

}  // namespace towline
