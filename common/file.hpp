#pragma once

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <towline/common/descriptor.hpp>

namespace towline {

/// A regular file, read by position. It is never mapped, so one that shrinks gives an error and
/// not SIGBUS. Any thread may use it.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }

  /// Fills `into`, or throws. It throws FormatError if the file's size or time of modification has
  /// changed since it was opened.
  void read(uint64_t offset, std::span<std::byte> into) const;
  std::string read(uint64_t offset, uint64_t size) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
  timespec modified_{};
};

/// A file that appears under its name whole or not at all.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path, mode_t mode = 0666);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view bytes) { write(std::as_bytes(std::span(bytes))); }

  /// Flushes to disk and gives the descriptor back. Nothing more can be written.
  void close();

  /// Closes, and takes the name from any file that has it.
  void commit();

  /// Closes, and takes the name unless a file has it.
  void commit_if_absent();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::filesystem::path draft_;
  Descriptor descriptor_;
};

/// The names in a folder, sorted.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

/// Makes a folder and its parents, where they are missing.
void make_folder(const std::filesystem::path& folder);

}  // namespace towline
