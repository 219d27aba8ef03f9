#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/common/file.hpp>
#include <towline/common/random.hpp>

namespace towline {
namespace {

// A PartNames locks the file ".towline-ID.part", and names its part files
// ".towline-ID.NUMBER.part".
constexpr std::string_view kPartStart = ".towline-";
constexpr const char* kPartEnd = ".part";

/// Throws the error that fits `errno`: "<action> '<path>': <reason>".
[[noreturn]] void fail_on(const std::filesystem::path& path, std::string_view action) {
  const int reason = errno;
  throw_errno(reason, text(action, ' ', quote(path.native())));
}

/// Returns the name of a part file's lock, or nothing for any other file.
std::optional<std::string> lock_of_part(const std::string& name) {
  if (!name.starts_with(kPartStart) || !name.ends_with(kPartEnd)) return std::nullopt;
  const size_t end = name.find_first_not_of("0123456789abcdef", kPartStart.size());
  if (end == kPartStart.size() || name[end] != '.') return std::nullopt;
  return name.substr(0, end) + kPartEnd;
}

std::shared_ptr<PartNames> part_names_beside(const std::filesystem::path& file) {
  const std::filesystem::path folder = folder_of_file(file);
  remove_abandoned_parts(folder);
  return std::make_shared<PartNames>(folder);
}

}  // namespace

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      // Without O_NONBLOCK, opening a named pipe would wait for a writer.
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!descriptor_ || ::fstat(descriptor_.get(), &status) != 0) fail_on(path_, "cannot open");
  if (!S_ISREG(status.st_mode)) throw FormatError(quote(path_.native()), " is not a regular file");
  size_ = status.st_size;
  modified_ = status.st_mtim;
}

void InputFile::read(uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got =
        ::pread(descriptor_.get(), into.data(), into.size(), static_cast<off_t>(offset));
    if (got == 0) throw FormatError(quote(path_.native()), " shrank while it was being read");
    if (got > 0) {
      into = into.subspan(got);
      offset += got;
    } else if (errno != EINTR) {
      fail_on(path_, "cannot read");
    }
  }
  check_unchanged();
}

void InputFile::read_directly(uint64_t offset, std::span<std::byte> into) const {
  constexpr uint64_t kBlock = 4096;
  const uint64_t skipped = offset % kBlock;
  const uint64_t length = (skipped + into.size() + kBlock - 1) / kBlock * kBlock;
  const Descriptor direct(
      ::open(text("/proc/self/fd/", descriptor_.get()).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  const std::unique_ptr<char, decltype(&std::free)> blocks(
      static_cast<char*>(std::aligned_alloc(kBlock, length)), std::free);
  const ssize_t got =
      ::pread(direct.get(), blocks.get(), length, static_cast<off_t>(offset - skipped));
  // An ordinary read works where this one did not, or else names the cause.
  if (std::cmp_less(got, skipped + into.size())) return read(offset, into);
  std::memcpy(into.data(), blocks.get() + skipped, into.size());
  check_unchanged();
}

// A write sets the time before it changes any byte, so this check comes after a read.
void InputFile::check_unchanged() const {
  struct stat status{};
  if (::fstat(descriptor_.get(), &status) != 0) fail_on(path_, "cannot read");
  if (std::cmp_not_equal(status.st_size, size_) || status.st_mtim.tv_sec != modified_.tv_sec ||
      status.st_mtim.tv_nsec != modified_.tv_nsec) {
    throw FormatError(quote(path_.native()), " was changed while it was being read");
  }
}

std::string InputFile::read(uint64_t offset, uint64_t size) const {
  std::string bytes(size, '\0');
  read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

PartNames::PartNames(const std::filesystem::path& folder) {
  // Another process may take the new file for abandoned before it is locked, and remove it.
  for (struct stat status{}; status.st_nlink == 0;) {
    prefix_ = folder / text(kPartStart, std::hex, random_value<uint64_t>());
    lock_ = Descriptor(
        ::open((prefix_ + kPartEnd).c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    // A failure to lock is ignored. On a file system without locks, `remove_abandoned_parts` cannot
    // lock either, and so removes nothing.
    while (lock_ && ::flock(lock_.get(), LOCK_EX) != 0 && errno == EINTR) continue;
    if (!lock_ || (::stat((prefix_ + kPartEnd).c_str(), &status) != 0 && errno != ENOENT)) {
      fail_on(folder, "cannot write in");
    }
  }
}

PartNames::~PartNames() { ::unlink((prefix_ + kPartEnd).c_str()); }

std::filesystem::path PartNames::next() { return text(prefix_, '.', ++count_, kPartEnd); }

void remove_abandoned_parts(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  static_cast<void>(attempt([&] { names = list_folder(folder); }));
  for (const std::string& name : names) {
    const std::optional<std::string> lock_name = lock_of_part(name);
    if (!lock_name) continue;
    const std::filesystem::path lock_path = folder / *lock_name;
    const Descriptor lock(::open(lock_path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (lock ? ::flock(lock.get(), LOCK_SH | LOCK_NB) == 0 : errno == ENOENT) {
      ::unlink((folder / name).c_str());
    }
  }
}

OutputFile::OutputFile(const std::filesystem::path& path, mode_t mode)
    : OutputFile(path, part_names_beside(path), std::nullopt, mode) {}

OutputFile::OutputFile(std::filesystem::path path, std::shared_ptr<PartNames> parts,
                       const std::optional<std::filesystem::path>& predecessor, mode_t mode)
    : path_(std::move(path)), parts_(std::move(parts)), part_path_(parts_->next()) {
  struct stat old{};
  const bool exists = ::stat(path_.c_str(), &old) == 0;
  if (exists && S_ISDIR(old.st_mode)) {
    throw_errno(EISDIR, text("cannot write ", quote(path_.native())));
  }
  const bool replaces =
      (exists || (predecessor && ::stat(predecessor->c_str(), &old) == 0)) && S_ISREG(old.st_mode);
  descriptor_ = Descriptor(
      ::open(part_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : mode));
  if (!descriptor_) fail();
  if (!replaces) return;
  // Only root may give a file away, and some file systems have neither owners nor modes.
  std::ignore = ::fchown(descriptor_.get(), -1, old.st_gid);
  std::ignore = ::fchmod(descriptor_.get(), old.st_mode & ACCESSPERMS);
  std::ignore = ::fchown(descriptor_.get(), old.st_uid, -1);
}

OutputFile::~OutputFile() { ::unlink(part_path_.c_str()); }

void OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t put = ::write(descriptor_.get(), bytes.data(), bytes.size());
    if (put >= 0) {
      bytes = bytes.subspan(put);
    } else if (errno != EINTR) {
      fail();
    }
  }
}

void OutputFile::close() {
  if (descriptor_ && ::fsync(descriptor_.get()) != 0) fail();
  descriptor_ = {};
}

void OutputFile::commit() {
  close();
  if (::rename(part_path_.c_str(), path_.c_str()) != 0) fail();
}

void OutputFile::commit_if_absent() {
  close();
  if (::link(part_path_.c_str(), path_.c_str()) != 0 && errno != EEXIST) fail();
}

void OutputFile::fail() const { fail_on(path_, "cannot write"); }

std::vector<std::string> list_folder(const std::filesystem::path& folder) {
  // This avoids directory_iterator, because LibTorch exports an older build of it, which would mix
  // with ours.
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir(folder.c_str()), ::closedir);
  if (!listing) fail_on(folder, "cannot list");
  std::vector<std::string> names;
  while (const dirent* item = ::readdir(listing.get())) names.emplace_back(item->d_name);
  std::erase_if(names, [](const std::string& name) { return name == "." || name == ".."; });
  std::ranges::sort(names);
  return names;
}

std::filesystem::path folder_of_file(const std::filesystem::path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

std::optional<uint64_t> free_disk_space(const std::filesystem::path& folder) {
  struct statvfs disk{};
  if (::statvfs(folder.c_str(), &disk) == 0) {
    if (disk.f_blocks == 0) return std::nullopt;
    return uint64_t{disk.f_bavail} * disk.f_frsize;
  }
  const bool missing = errno == ENOENT;
  const std::filesystem::path parent = folder_of_file(folder);
  return missing && parent != folder ? free_disk_space(parent) : std::nullopt;
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  if (!folder.empty()) std::filesystem::create_directories(folder, error);
  if (error) throw_errno(error.value(), text("cannot make the folder ", quote(folder.native())));
}

}  // namespace towline
