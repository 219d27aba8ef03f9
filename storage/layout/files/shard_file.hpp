#pragma once

#include <towline/common/file.hpp>
#include <towline/storage/layout/files/safetensors_header.hpp>

namespace towline {

/// One safetensors file, open and checked. Any thread may use it.
class ShardFile {
 public:
  /// Throws NotFoundError or FormatError, naming the file and the cause.
  explicit ShardFile(const std::filesystem::path& path);

  /// Its offsets count from the start of the data, as those of `read` do.
  const Layout& layout() const { return layout_; }
  const std::map<std::string, std::string>& ties() const { return ties_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  void read(uint64_t offset, std::span<std::byte> into) const { file_.read(data_ + offset, into); }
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

/// Throws as ShardFile does.
ShardIndex read_shard_index(const std::filesystem::path& path);

}  // namespace towline
