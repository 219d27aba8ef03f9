#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <random>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/common/file.hpp>

namespace towline {

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      // Without O_NONBLOCK, opening a named pipe would wait for a writer.
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!descriptor_ || ::fstat(descriptor_.get(), &status) != 0) {
    const int reason = errno;
    throw_errno(reason, text("cannot open ", quote(path_.native())));
  }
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
    } else if (const int reason = errno; reason != EINTR) {
      throw_errno(reason, text("cannot read ", quote(path_.native())));
    }
  }
  // A write sets the time before it changes any byte, so this check comes after the read.
  struct stat status{};
  if (::fstat(descriptor_.get(), &status) != 0) {
    const int reason = errno;
    throw_errno(reason, text("cannot read ", quote(path_.native())));
  }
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

OutputFile::OutputFile(std::filesystem::path path, mode_t mode)
    : path_(std::move(path)),
      draft_(path_.parent_path() / text(".towline-", std::hex, std::random_device{}(), ".part")),
      descriptor_(::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)) {
  if (!descriptor_) fail();
}

OutputFile::~OutputFile() { ::unlink(draft_.c_str()); }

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
  if (::rename(draft_.c_str(), path_.c_str()) != 0) fail();
}

void OutputFile::commit_if_absent() {
  close();
  if (::link(draft_.c_str(), path_.c_str()) != 0 && errno != EEXIST) fail();
}

void OutputFile::fail() const {
  const int reason = errno;
  throw_errno(reason, text("cannot write ", quote(path_.native())));
}

std::vector<std::string> list_folder(const std::filesystem::path& folder) {
  // Not directory_iterator: LibTorch exports an older build of it, which would mix with ours.
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir(folder.c_str()), ::closedir);
  if (!listing) {
    const int reason = errno;
    throw_errno(reason, text("cannot list ", quote(folder.native())));
  }
  std::vector<std::string> names;
  while (const dirent* item = ::readdir(listing.get())) names.emplace_back(item->d_name);
  std::erase_if(names, [](const std::string& name) { return name == "." || name == ".."; });
  std::ranges::sort(names);
  return names;
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  if (!folder.empty()) std::filesystem::create_directories(folder, error);
  if (error) throw_errno(error.value(), text("cannot make the folder ", quote(folder.native())));
}

}  // namespace towline
