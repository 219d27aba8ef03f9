#include <fcntl.h>

#include <algorithm>
#include <deque>
#include <future>

#include <towline/common/codec.hpp>
#include <towline/common/file.hpp>
#include <towline/common/log.hpp>
#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/pool/node/share_file.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>

namespace towline::pooling {
namespace {

/// The stamp has a block to itself, and the data begins and ends on one, as direct reads need.
constexpr uint64_t kDiskBlock = 4096;

/// It lies before the header at the front of the file, and after the copy at the end.
struct HeaderSeal {
  uint64_t size = 0;
  uint64_t checksum = 0;
};

struct NumberStamp {
  uint64_t number = 0;
  Epoch epoch = Epoch::kNone;
  uint64_t checksum = 0;

  uint64_t expected() const { return digest_of(Encoder().put(number).put(epoch).take()); }
};

uint64_t checksum_of(std::span<const std::byte> bytes) {
  return digest_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

std::span<const std::byte> bytes_in(const std::string& text) {
  return std::as_bytes(std::span(text));
}

std::string stamp_bytes(std::pair<uint64_t, Epoch> stamp) {
  NumberStamp stored{stamp.first, stamp.second};
  stored.checksum = stored.expected();
  return Encoder().put(stored).take();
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
  constexpr uint64_t kSeal = sizeof(HeaderSeal);
  for (const bool front : {true, false}) {
    if (file.size() < kDiskBlock + kSeal) break;
    const uint64_t seal_at = front ? kDiskBlock : file.size() - kSeal;
    const auto seal = Decoder(file.read(seal_at, kSeal)).get<HeaderSeal>();
    if (seal.size > file.size() - kDiskBlock - kSeal) continue;
    std::string header = file.read(front ? seal_at + kSeal : seal_at - seal.size, seal.size);
    if (digest_of(header) == seal.checksum) return header;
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

ShareFile::ShareFile(const std::filesystem::path& folder, const Header& header,
                     Quota::ChargePtr charge)
    : stem_(folder / text(hex(header.record.content), '-', hex(random_value<uint64_t>()))),
      header_(Encoder()
                  .put_string(header.record.serialize())
                  .put_string(header.layout)
                  .put(header.arc)
                  .take()),
      written_(header.arc.count),
      checksums_(header.arc.count),
      charge_(std::move(charge)) {
  const uint64_t header_size = header_.size() + checksums_.size() * sizeof(uint64_t);
  describe(header, header_size);
  const uint64_t total =
      data_start_ + align_up(size_, kDiskBlock) + header_size + sizeof(HeaderSeal);
  const Descriptor file = open_to_write(O_CREAT | O_EXCL);
  if (const int reason = ::posix_fallocate(file.get(), 0, static_cast<off_t>(total)); reason != 0) {
    remove();
    throw_errno(reason, text("cannot write ", format_bytes(total), " in ", quote(folder.native())));
  }
}

ShareFile::ShareFile(std::filesystem::path path, Header& header, Quota& disk) : committed_(true) {
  const InputFile file(path);
  stem_ = path.replace_extension();
  const std::string stored = read_header(file);
  Decoder in(stored);
  header.record = Record::parse(in.get_string());
  header.layout = in.get_string();
  header.arc = header.record.checked(in.get<Arc>());
  for (uint32_t slot = 0; slot < header.arc.count; ++slot) checksums_.push_back(in.get<uint64_t>());
  // Without a sound stamp, the number comes from the directory.
  auto stamp = Decoder(file.read(0, sizeof(NumberStamp))).get<NumberStamp>();
  if (stamp.checksum != stamp.expected()) stamp = {};
  header.record.info.version = stamp.number;
  header.record.epoch = stamp.epoch;
  describe(header, stored.size());
  charge_ = disk.count(size_);
}

ShareFile::~ShareFile() {
  if (!committed_) remove();
}

void ShareFile::describe(const Header& header, uint64_t header_size) {
  name_ = header.record.info.name;
  extent_size_ = header.record.extent_size;
  size_ = share_size(header.record, header.arc);
  data_start_ = align_up(kDiskBlock + sizeof(HeaderSeal) + header_size, kDiskBlock);
  stamp_ = {header.record.info.version, header.record.epoch};
}

std::filesystem::path ShareFile::path() const {
  return stem_.native() + std::string(committed_ ? kSuffix : kPartSuffix);
}

Descriptor ShareFile::open_to_read() const {
  Descriptor file(::open(path().c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && is_shortage(errno)) throw_errno(errno, "cannot read the data folder");
  return file;
}

Descriptor ShareFile::open_to_write(int flags) const {
  const std::filesystem::path name = path();
  Descriptor file(::open(name.c_str(), O_WRONLY | O_CLOEXEC | flags, 0600));
  if (!file) {
    const int reason = errno;
    throw_errno(reason, text("cannot write ", quote(name.native())));
  }
  return file;
}

void ShareFile::put(const Descriptor& file, uint64_t offset,
                    std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done =
        ::pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done >= 0) {
      bytes = bytes.subspan(done);
      offset += done;
    } else if (const int reason = errno; reason != EINTR) {
      throw_errno(reason, text("cannot write ", quote(path().native())));
    }
  }
}

void ShareFile::sync(const Descriptor& file) const {
  if (::fdatasync(file.get()) == 0) return;
  const int reason = errno;
  throw_errno(reason, text("cannot write ", quote(path().native())));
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
    put(file, offset, part);
    // The disk begins now, and not at the commit.
    ::sync_file_range(file.get(), static_cast<off_t>(offset), std::ssize(part),
                      SYNC_FILE_RANGE_WRITE);
    written_[slot] = true;
    bytes = bytes.subspan(part.size());
  }
}

void ShareFile::patch(std::span<const uint32_t> slots, const Memory& window, const Plan& plan) {
  const Memory merged(Allocation::create(window.size()));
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
  copy_pieces(cursor, window, merged);
  for (size_t index = 0; index < slots.size(); ++index) write_slots(slots[index], slot_in(index));
}

void ShareFile::commit() {
  const std::scoped_lock writing(writing_);
  if (committed_) return;
  Encoder sums;
  for (uint64_t slot = 0; slot < checksums_.size(); ++slot) {
    if (!written_[slot]) checksums_[slot] = digest_of(std::string(slot_size(slot), '\0'));
    sums.put(checksums_[slot]);
  }
  const std::string header = header_ + sums.take();
  const std::string seal = Encoder().put(HeaderSeal{header.size(), digest_of(header)}).take();
  const Descriptor file = open_to_write();
  put(file, 0, bytes_in(stamp_bytes(stamp_)));
  put(file, kDiskBlock, bytes_in(seal + header));
  put(file, data_start_ + align_up(size_, kDiskBlock), bytes_in(header + seal));
  sync(file);
  ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  if (::rename(path().c_str(), (stem_.native() + std::string(kSuffix)).c_str()) != 0) {
    const int reason = errno;
    throw_errno(reason, text("cannot write ", quote(path().native())));
  }
  committed_ = true;
  header_ = std::string();
  sync_folder(stem_.parent_path());
}

void ShareFile::stamp(const Record& record) {
  const std::pair wanted(record.info.version, record.epoch);
  const std::scoped_lock writing(writing_);
  if (stamp_ == wanted) return;
  if (committed_) {
    const Descriptor file = open_to_write();
    put(file, 0, bytes_in(stamp_bytes(wanted)));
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
  std::deque<std::future<bool>> reads;
  for (uint64_t first = 0; first < checksums_.size() || !reads.empty(); reads.pop_front()) {
    heed_interrupts();
    for (; first < checksums_.size() && reads.size() < kReadsAtOnce; first += step) {
      reads.push_back(std::async(std::launch::async, read_from, first));
    }
    sound = reads.front().get() && sound;
  }
  return sound;
}

std::set<uint32_t> ShareFile::damaged_slots() const {
  const std::scoped_lock lock(mutex_);
  return damaged_slots_;
}

void ShareFile::mend(uint32_t slot, std::span<const std::byte> bytes) {
  if (checksum_of(bytes) != checksums_.at(slot)) {
    throw ChecksumError("another node's copy of the extent differs from this one's checksum");
  }
  const Descriptor file = open_to_write();
  put(file, data_start_ + slot * extent_size_, bytes);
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
  // A read that then misses the file does not take that for damage.
  std::unique_lock lock(mutex_);
  const Quota::ChargePtr charge = std::move(charge_);
  lock.unlock();
  ::unlink(path().c_str());
}

}  // namespace towline::pooling
