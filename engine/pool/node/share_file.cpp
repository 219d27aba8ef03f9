#include <fcntl.h>

#include <algorithm>
#include <future>

#include <towline/common/codec.hpp>
#include <towline/common/file.hpp>
#include <towline/common/log.hpp>
#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/base/read_ahead.hpp>
#include <towline/engine/pool/node/share_file.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

namespace towline::pooling {
namespace {

/// The stamp has a block to itself. The data begins and ends on a block, as direct reads need.
constexpr uint64_t kDiskBlock = 4096;

/// The header is stored twice. This precedes the copy at the file's front, and follows the one at
/// its end.
struct HeaderChecksum {
  uint64_t size = 0;
  uint64_t checksum = 0;
};

/// The stamp is the file's first bytes. It says under which number the version was last listed.
struct NumberStamp {
  uint64_t number = 0;
  Epoch epoch = Epoch::kNone;
  uint64_t checksum = 0;

  uint64_t expected() const { return digest_of(encode(number, epoch)); }
};

/// This is the header as it is stored, with a checksum for each slot.
struct StoredShareHeader {
  ShareFileHeader share;
  Trailing<uint64_t> checksums;
};

uint64_t checksum_of(std::span<const std::byte> bytes) {
  return digest_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

std::span<const std::byte> bytes_in(const std::string& text) {
  return std::as_bytes(std::span(text));
}

std::string encode_stamp(const VersionRecord& record) {
  NumberStamp stamp{record.info.version, record.epoch};
  stamp.checksum = stamp.expected();
  return encode(stamp);
}

/// Returns how many bytes it read before the end of the file or an error.
uint64_t read_at(const Descriptor& file, uint64_t offset, std::span<std::byte> into) {
  uint64_t done = 0;
  while (file && done < into.size()) {
    const ssize_t got =
        ::pread(file.get(), &into[done], into.size() - done, static_cast<off_t>(offset + done));
    if (got > 0) {
      done += got;
    } else if (got < 0 && is_shortage(errno)) {
      throw_errno(errno, "cannot read the data folder");
    } else if (got == 0 || errno != EINTR) {
      break;
    }
  }
  return done;
}

std::string read_header(const InputFile& file) {
  constexpr uint64_t kSumSize = sizeof(HeaderChecksum);
  for (const bool front : {true, false}) {
    if (file.size() < kDiskBlock + kSumSize) break;
    const uint64_t sum_at = front ? kDiskBlock : file.size() - kSumSize;
    const auto sum = decode<HeaderChecksum>(file.read(sum_at, kSumSize));
    if (sum.size > file.size() - kDiskBlock - kSumSize) continue;
    std::string header = file.read(front ? sum_at + kSumSize : sum_at - sum.size, sum.size);
    if (digest_of(header) == sum.checksum) return header;
  }
  throw FormatError(quote(file.path().native()), " is too damaged to tell what it holds");
}

}  // namespace

void sync_folder(const std::filesystem::path& folder) {
  const Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!opened || ::fsync(opened.get()) != 0) {
    const int reason = errno;
    throw_errno(reason, text("cannot write in ", quote(folder.native())));
  }
}

ShareFile::ShareFile(const std::filesystem::path& folder, const ShareFileHeader& header,
                     Quota::ChargePtr charge)
    : stem_(folder / text(hex(header.record.content), '-', hex(random_value<uint64_t>()))),
      header_(encode(header)),
      written_(header.arc.count),
      checksums_(header.arc.count),
      charge_(std::move(charge)) {
  const uint64_t header_size = header_.size() + checksums_.size() * sizeof(uint64_t);
  set_geometry(header, header_size);
  const uint64_t total =
      data_start_ + align_up(size_, kDiskBlock) + header_size + sizeof(HeaderChecksum);
  const Descriptor file = open_to_write(O_CREAT | O_EXCL);
  if (const int reason = ::posix_fallocate(file.get(), 0, static_cast<off_t>(total)); reason != 0) {
    remove();
    throw_errno(reason, text("cannot write ", format_bytes(total), " in ", quote(folder.native())));
  }
}

ShareFile::ShareFile(std::filesystem::path path, ShareFileHeader& header, Quota& disk)
    : committed_(true) {
  const InputFile file(path);
  stem_ = path.replace_extension();
  const std::string stored = read_header(file);
  auto [share, checksums] = decode<StoredShareHeader>(stored);
  share.record.check(checksums.size() == share.record.checked(share.arc).count);
  header = std::move(share);
  checksums_ = std::move(checksums);
  // Without a sound stamp, the number comes from the directory.
  auto stamp = decode<NumberStamp>(file.read(0, sizeof(NumberStamp)));
  if (stamp.checksum != stamp.expected()) stamp = {};
  header.record.info.version = stamp.number;
  header.record.epoch = stamp.epoch;
  set_geometry(header, stored.size());
  charge_ = disk.count(size_);
}

ShareFile::~ShareFile() {
  if (!committed_) remove();
}

void ShareFile::set_geometry(const ShareFileHeader& header, uint64_t header_size) {
  name_ = header.record.info.name;
  extent_size_ = header.record.extent_size;
  size_ = share_size(header.record, header.arc);
  data_start_ = align_up(kDiskBlock + sizeof(HeaderChecksum) + header_size, kDiskBlock);
  stamp_ = encode_stamp(header.record);
}

std::filesystem::path ShareFile::path() const {
  return stem_.native() + std::string(committed_ ? kSuffix : kPartSuffix);
}

Descriptor ShareFile::open_to_read() const {
  Descriptor file(::open(path().c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && is_shortage(errno)) throw_errno(errno, "cannot read the data folder");
  return file;
}

void ShareFile::throw_cannot_write() const {
  const int reason = errno;
  throw_errno(reason, text("cannot write ", quote(path().native())));
}

Descriptor ShareFile::open_to_write(int flags) const {
  Descriptor file(::open(path().c_str(), O_WRONLY | O_CLOEXEC | flags, 0600));
  if (!file) throw_cannot_write();
  return file;
}

void ShareFile::write_at(const Descriptor& file, uint64_t offset,
                         std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done =
        ::pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) throw_cannot_write();
    bytes = bytes.subspan(done);
    offset += done;
  }
}

void ShareFile::sync(const Descriptor& file) const {
  if (::fdatasync(file.get()) != 0) throw_cannot_write();
}

void ShareFile::write(uint64_t first, std::span<const std::byte> bytes) {
  const std::scoped_lock writing(writing_);
  write_slots(first, bytes);
}

void ShareFile::write_slots(uint64_t first, std::span<const std::byte> bytes) {
  if (committed_) throw InvalidArgumentError("the share has been sealed");
  const Descriptor file = open_to_write();
  for (uint64_t slot = first; !bytes.empty(); ++slot) {
    heed_interrupts();
    const std::span part = bytes.first(slot_size(slot));
    const uint64_t offset = data_start_ + slot * extent_size_;
    checksums_.at(slot) = checksum_of(part);
    write_at(file, offset, part);
    // Writeback starts now, so that the commit has less to wait for.
    ::sync_file_range(file.get(), static_cast<off_t>(offset), std::ssize(part),
                      SYNC_FILE_RANGE_WRITE);
    written_[slot] = true;
    bytes = bytes.subspan(part.size());
  }
}

void ShareFile::patch(std::span<const uint32_t> slots, const Memory& buffer, const Plan& plan) {
  const Memory merged(Allocation::create(buffer.size()));
  const auto slot_in = [&](size_t index) {
    return std::span(merged.spans()[0].data + index * extent_size_, slot_size(slots[index]));
  };
  const std::scoped_lock writing(writing_);
  const Descriptor file = open_to_read();
  for (size_t index = 0; index < slots.size(); ++index) {
    if (!written_.at(slots[index])) continue;
    read_at(file, data_start_ + slots[index] * extent_size_, slot_in(index));
    if (checksum_of(slot_in(index)) != checksums_[slots[index]]) {
      throw ChecksumError(quote(path().native()), " was damaged while it was being written");
    }
  }
  Plan::Cursor cursor(plan);
  copy_pieces(cursor, buffer, merged);
  for (size_t index = 0; index < slots.size(); ++index) write_slots(slots[index], slot_in(index));
}

void ShareFile::commit() {
  const std::scoped_lock writing(writing_);
  if (committed_) return;
  for (uint64_t slot = 0; slot < checksums_.size(); ++slot) {
    if (!written_[slot]) checksums_[slot] = digest_of(std::string(slot_size(slot), '\0'));
  }
  const std::string header = header_ + encode(checksums_);
  const std::string sum = encode(HeaderChecksum{header.size(), digest_of(header)});
  const Descriptor file = open_to_write();
  write_at(file, 0, bytes_in(stamp_));
  write_at(file, kDiskBlock, bytes_in(sum + header));
  write_at(file, data_start_ + align_up(size_, kDiskBlock), bytes_in(header + sum));
  sync(file);
  ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  const std::string name = stem_.native() + std::string(kSuffix);
  if (::rename(path().c_str(), name.c_str()) != 0) throw_cannot_write();
  committed_ = true;
  header_ = std::string();
  sync_folder(stem_.parent_path());
}

void ShareFile::stamp(const VersionRecord& record) {
  const std::string wanted = encode_stamp(record);
  const std::scoped_lock writing(writing_);
  if (stamp_ == wanted) return;
  if (committed_) {
    const Descriptor file = open_to_write();
    write_at(file, 0, bytes_in(wanted));
    sync(file);
  }
  stamp_ = wanted;
}

bool ShareFile::read_checked(const Descriptor& file, uint64_t first, uint64_t count,
                             std::byte* into) {
  const uint64_t length = (count - 1) * extent_size_ + slot_size(first + count - 1);
  const uint64_t got =
      read_at(file, data_start_ + first * extent_size_, {into, align_up(length, kDiskBlock)});
  bool sound = true;
  for (uint64_t slot = first; slot < first + count; ++slot) {
    const uint64_t start = (slot - first) * extent_size_;
    const uint64_t size = slot_size(slot);
    if (start + size <= got && checksum_of({into + start, size}) == checksums_[slot]) continue;
    sound = false;
    const std::scoped_lock lock(mutex_);
    if (!charge_) throw NotFoundError("the share has been removed");
    damaged_slots_.insert(slot);
    if (!damaged_.exchange(true))
      warn(text("this node's part of a version of ", quote(name_), " is damaged, in ",
                quote(path().native())));
  }
  return sound;
}

void ShareFile::read(std::span<const uint32_t> slots, std::byte* into) {
  const Descriptor file = open_to_read();
  for (const uint32_t slot : slots) {
    if (!read_checked(file, slot, 1, into)) {
      throw ChecksumError("an extent fails its checksum in ", quote(path().native()));
    }
    into += extent_size_;
  }
}

bool ShareFile::scan(std::byte* into) {
  // Several reads at once keep the disk busy while pages are being faulted in and checked.
  constexpr size_t kReadsAtOnce = 6;
  const uint64_t step = std::max<uint64_t>(1, 8 * kMiB / extent_size_);
  const Descriptor file = open_to_read();
  ::fcntl(file.get(), F_SETFL, O_DIRECT);
  const auto read_from = [&](uint64_t first) {
    const auto scratch = Allocation::create(into == nullptr ? step * extent_size_ : 0);
    return read_checked(file, first, std::min(step, checksums_.size() - first),
                        into == nullptr ? scratch->data() : into + first * extent_size_);
  };
  bool sound = true;
  const auto start = [&](size_t number) {
    return std::async(std::launch::async, read_from, number * step);
  };
  ReadAhead<std::future<bool>> reads((checksums_.size() + step - 1) / step);
  reads.run(kReadsAtOnce, start, [&](std::future<bool>& read, size_t /*number*/) {
    heed_interrupts();
    sound = read.get() && sound;
  });
  return sound;
}

std::set<uint32_t> ShareFile::damaged_slots() const {
  const std::scoped_lock lock(mutex_);
  return damaged_slots_;
}

void ShareFile::repair_slot(uint32_t slot, std::span<const std::byte> bytes) {
  if (checksum_of(bytes) != checksums_.at(slot)) {
    throw ChecksumError("another node's copy of the extent differs from this one's checksum");
  }
  const Descriptor file = open_to_write();
  write_at(file, data_start_ + slot * extent_size_, bytes);
  sync(file);
  const std::scoped_lock lock(mutex_);
  damaged_slots_.erase(slot);
  damaged_ = !damaged_slots_.empty();
}

void ShareFile::set_reclaimable(bool reclaimable) {
  const std::scoped_lock lock(mutex_);
  if (charge_) charge_->set_reclaimable(reclaimable);
}

void ShareFile::remove() {
  // The charge goes first, so that a read which then misses the file does not take that for damage.
  std::unique_lock lock(mutex_);
  const Quota::ChargePtr charge = std::move(charge_);
  lock.unlock();
  ::unlink(path().c_str());
}

}  // namespace towline::pooling
