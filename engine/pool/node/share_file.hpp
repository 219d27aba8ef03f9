#pragma once

#include <atomic>
#include <filesystem>
#include <set>
#include <span>

#include <towline/common/descriptor.hpp>
#include <towline/engine/base/quota.hpp>
#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline::pooling {

/// Holds what a node must know to serve a share after a restart.
struct ShareFileHeader {
  /// The record has no shares. Its number is 0 unless the version was listed when it was last seen.
  VersionRecord record;
  std::string layout;
  Arc arc;
};

/// Stores one share in a node's data folder, with a checksum for each extent. docs/wire.md has the
/// format. DataFolder makes these objects, and the node's jobs and background tasks read and write
/// them. It keeps no descriptor open. Any thread may use it, and long calls heed the thread's
/// InterruptScope.
class ShareFile {
 public:
  /// A file's name ends in kPartSuffix until it is committed, and in kSuffix from then on.
  static constexpr std::string_view kSuffix = ".share";
  static constexpr std::string_view kPartSuffix = ".part";

  /// Makes a file of zeros in `folder`, and reserves its disk space. Unless the file is committed,
  /// the destructor removes it. Throws ResourceError if the disk is full.
  ShareFile(const std::filesystem::path& folder, const ShareFileHeader& header,
            Quota::ChargePtr charge);
  /// Opens a committed file, fills `header`, and counts the share against `disk`. Throws
  /// FormatError if neither copy of its header is sound.
  ShareFile(std::filesystem::path path, ShareFileHeader& header, Quota& disk);
  ShareFile(const ShareFile&) = delete;
  ShareFile& operator=(const ShareFile&) = delete;
  ~ShareFile();

  /// Writes whole slots, from `first` on.
  void write(uint64_t first, std::span<const std::byte> bytes);
  /// Changes only the bytes that `plan` copies from `buffer`, in which `slots` lie end to end. The
  /// plan has the buffer's offsets on both sides.
  void patch(std::span<const uint32_t> slots, const Memory& buffer, const Plan& plan);
  /// Returns once the file would survive a power cut.
  void commit();

  /// Records the version's number and epoch, and returns once they are on disk.
  void stamp(const VersionRecord& record);

  /// Reads `slots` to `into`, end to end. Throws ChecksumError if one is damaged.
  void read(std::span<const uint32_t> slots, std::byte* into);
  /// Reads and checks every slot, bypassing the page cache. `into` is null, or points to whole
  /// pages that receive the share. Returns false if a slot is damaged.
  bool scan(std::byte* into);

  /// Returns the slots that reads have found damaged.
  std::set<uint32_t> damaged_slots() const;
  bool is_damaged() const { return damaged_; }
  /// Rewrites a damaged slot. Throws ChecksumError unless `bytes` match the slot's checksum.
  void repair_slot(uint32_t slot, std::span<const std::byte> bytes);

  uint64_t slot_size(uint64_t slot) const {
    return std::min(extent_size_, size_ - slot * extent_size_);
  }
  void set_reclaimable(bool reclaimable);
  /// Deletes the file, and gives its room back.
  void remove();

 private:
  void set_geometry(const ShareFileHeader& header, uint64_t header_size);
  /// Returns an empty descriptor if the file cannot be opened. Throws if the process is short of
  /// descriptors or memory.
  Descriptor open_to_read() const;
  Descriptor open_to_write(int flags = 0) const;
  void write_at(const Descriptor& file, uint64_t offset, std::span<const std::byte> bytes) const;
  void sync(const Descriptor& file) const;
  /// Throws the error for `errno`, with the file's name.
  [[noreturn]] void throw_cannot_write() const;
  void write_slots(uint64_t first, std::span<const std::byte> bytes);
  /// Reads adjacent slots, and notes those that are damaged. Returns true if all are sound.
  bool read_checked(const Descriptor& file, uint64_t first, uint64_t count, std::byte* into);
  std::filesystem::path path() const;

  /// This is the file's path without its suffix.
  std::filesystem::path stem_;
  std::string name_;
  uint64_t extent_size_ = 0;
  uint64_t size_ = 0;
  uint64_t data_start_ = 0;
  std::atomic<bool> committed_ = false;
  std::atomic<bool> damaged_ = false;

  /// This mutex is held through each write, and guards the members up to `mutex_`.
  std::mutex writing_;
  /// Until the commit, this holds the encoded header without the checksums.
  std::string header_;
  std::vector<bool> written_;
  /// The checksums do not change after the commit, so reads need no lock.
  Trailing<uint64_t> checksums_;
  std::string stamp_;

  mutable std::mutex mutex_;
  std::set<uint32_t> damaged_slots_;
  Quota::ChargePtr charge_;
};

/// Returns once the names in `folder` would survive a power cut.
void sync_folder(const std::filesystem::path& folder);

}  // namespace towline::pooling
