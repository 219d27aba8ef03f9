#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <towline/common/descriptor.hpp>

// This header reads and writes files safely. Checkpoints, a node's data folder, the token file,
// etcd's credentials and the streamer's trace go through it. Every call may block on the disk, and
// runs on its caller's thread.

namespace towline {

/// Reads a regular file by position. The file is never mapped, so one that shrinks gives an error
/// and not SIGBUS. Any thread may use it.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }

  /// Fills `into`, or throws. It throws FormatError if the file's size or time of modification has
  /// changed since it was opened.
  void read(uint64_t offset, std::span<std::byte> into) const;
  std::string read(uint64_t offset, uint64_t size) const;

  /// Works like `read`, but leaves the page cache out where the file system can. That is faster for
  /// a few megabytes that are not cached, and slower for all else.
  void read_directly(uint64_t offset, std::span<std::byte> into) const;

 private:
  void check_unchanged() const;

  std::filesystem::path path_;
  Descriptor descriptor_;
  uint64_t size_ = 0;
  timespec modified_{};
};

/// Hands out hidden names in one folder for part files, which are files still being written. While
/// it lives it holds a lock in that folder, by which `remove_abandoned_parts` tells its files from
/// those of a killed process.
class PartNames {
 public:
  explicit PartNames(const std::filesystem::path& folder);
  PartNames(const PartNames&) = delete;
  PartNames& operator=(const PartNames&) = delete;
  ~PartNames();

  std::filesystem::path next();

 private:
  std::string prefix_;
  Descriptor lock_;
  uint64_t count_ = 0;
};

/// Removes the part files in `folder` that nobody is writing. It silently leaves any file that it
/// cannot examine or remove.
void remove_abandoned_parts(const std::filesystem::path& folder);

/// Writes a file that appears under its name whole or not at all. The file keeps the mode of a file
/// that it replaces, and also the owner as far as this process may set that.
class OutputFile {
 public:
  /// `mode` applies only if the file replaces no other.
  explicit OutputFile(const std::filesystem::path& path, mode_t mode = 0666);
  /// Begins one of many files that share `parts`, so that a closed file holds no descriptor. If no
  /// file exists at `path`, the mode and owner come from `predecessor`.
  OutputFile(std::filesystem::path path, std::shared_ptr<PartNames> parts,
             const std::optional<std::filesystem::path>& predecessor, mode_t mode = 0666);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view bytes) { write(std::as_bytes(std::span(bytes))); }

  /// Flushes the file to disk and closes its descriptor. Nothing more can be written.
  void close();

  /// Closes the file and gives it its name, replacing any file of that name.
  void commit();

  /// Closes the file and gives it its name, unless a file of that name exists.
  void commit_if_absent();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::shared_ptr<PartNames> parts_;
  std::filesystem::path part_path_;
  Descriptor descriptor_;
};

/// Returns the names in a folder, sorted.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

/// Returns the folder that holds `file`, which is "." for a bare name.
std::filesystem::path folder_of_file(const std::filesystem::path& file);

/// Returns how many bytes can be written in `folder`, which need not exist yet. Returns nothing if
/// its file system does not say.
std::optional<uint64_t> free_disk_space(const std::filesystem::path& folder);

/// Makes a folder and its parents, where they are missing.
void make_folder(const std::filesystem::path& folder);

}  // namespace towline
