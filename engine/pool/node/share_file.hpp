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

/// What a node must know of a share to serve it.
struct ShareFileHeader {
  /// It has no shares. Its number is 0 unless the version was listed when it was last seen.
  VersionRecord record;
  std::string layout;
  Arc arc;
};

/// A share in a node's data folder, with a checksum for each extent. docs/wire.md has the format.
/// It keeps no descriptor open. Any thread may use it, and long calls heed its InterruptScope.
class ShareFile {
 public:
  /// How the names of committed files end, and of the others.
  static constexpr std::string_view kSuffix = ".share";
  static constexpr std::string_view kPartSuffix = ".part";

  /// Makes a file of zeros in `folder`, and has the disk set its room aside. Unless it is
  /// committed, it goes when this does. Throws ResourceError if the disk is full.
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
  /// Changes only what `plan` copies from `window`, in which `slots` lie end to end. The plan has
  /// the window's offsets on both sides.
  void patch(std::span<const uint32_t> slots, const Memory& buffer, const Plan& plan);
  /// Returns once the file would survive a power cut.
  void commit();

  /// Records the version's number and epoch, and returns once they are on disk.
  void stamp(const VersionRecord& record);

  /// Reads `slots` to `into`, end to end. Throws ChecksumError if one is damaged.
  void read(std::span<const uint32_t> slots, std::byte* into);
  /// Reads and checks every slot, past the page cache. `into` is null, or whole pages that get the
  /// share. Returns false if a slot is damaged.
  bool scan(std::byte* into);

  /// The slots that reads have found damaged.
  std::set<uint32_t> damaged_slots() const;
  bool is_damaged() const { return damaged_; }
  /// Puts a damaged slot right. Throws ChecksumError unless these are its bytes.
  void repair_slot(uint32_t slot, std::span<const std::byte> bytes);

  uint64_t slot_size(uint64_t slot) const {
    return std::min(extent_size_, size_ - slot * extent_size_);
  }
  void set_reclaimable(bool reclaimable);
  /// Deletes the file, and gives its room back.
  void remove();

 private:
  void set_geometry(const ShareFileHeader& header, uint64_t header_size);
  /// Empty if the file cannot be read. Throws if the process is short of descriptors or memory.
  Descriptor open_to_read() const;
  Descriptor open_to_write(int flags = 0) const;
  void write_at(const Descriptor& file, uint64_t offset, std::span<const std::byte> bytes) const;
  void sync(const Descriptor& file) const;
  /// Throws the error for `errno`, with the file's name.
  [[noreturn]] void throw_cannot_write() const;
  void write_slots(uint64_t first, std::span<const std::byte> bytes);
  /// Reads neighbouring slots, and notes those that are damaged. Returns whether none is.
  bool read_checked(const Descriptor& file, uint64_t first, uint64_t count, std::byte* into);
  std::filesystem::path path() const;

  /// Without the suffix.
  std::filesystem::path stem_;
  std::string name_;
  uint64_t extent_size_ = 0;
  uint64_t size_ = 0;
  uint64_t data_start_ = 0;
  std::atomic<bool> committed_ = false;
  std::atomic<bool> damaged_ = false;

  /// Held through each write, and guards the members up to `mutex_`.
  std::mutex writing_;
  /// Until the commit, the header without the checksums.
  std::string header_;
  std::vector<bool> written_;
  /// They do not change after the commit.
  Trailing<uint64_t> checksums_;
  std::string stamp_;

  mutable std::mutex mutex_;
  std::set<uint32_t> damaged_slots_;
  Quota::ChargePtr charge_;
};

/// Returns once the names in `folder` would survive a power cut.
void sync_folder(const std::filesystem::path& folder);

}  // namespace towline::pooling
