#include <fcntl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/common/log.hpp>
#include <towline/common/system.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/allocation.hpp>
#include <towline/transport/backends/socket/splice_pipe.hpp>

namespace towline::sockets {
namespace {

// A larger pipe is no faster, and all of a user's pipes share one quota.
constexpr int kPipeBytes = 256 * kKiB;

/// Splicing costs the same for each page that a part touches, however little of it. So small parts
/// are cheaper to copy, and so are rows of 4 KiB that each straddle two pages.
bool is_worth_splicing(std::span<const iovec> parts) {
  constexpr uint64_t kLeastBytesPerPage = 3 * kKiB;
  const int shift = std::countr_zero(page_size());
  uint64_t bytes = 0;
  uint64_t pages = 0;
  for (const iovec& part : parts) {
    const auto start = reinterpret_cast<uintptr_t>(part.iov_base);
    bytes += part.iov_len;
    pages += ((start + part.iov_len - 1) >> shift) - (start >> shift) + 1;
  }
  return bytes >= pages * kLeastBytesPerPage;
}

}  // namespace

SplicePipe::SplicePipe() : dev_null_(::open("/dev/null", O_WRONLY | O_CLOEXEC)) {
  std::array<int, 2> ends{-1, -1};
  const bool made = dev_null_ && ::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0;
  read_end_ = Descriptor(ends[0]);
  write_end_ = Descriptor(ends[1]);
  // A user who has too many pipes gets tiny ones, which would be slower than copying.
  if (!made || ::fcntl(write_end_.get(), F_SETPIPE_SZ, kPipeBytes) < 0)
    disable("cannot have a pipe");
}

void SplicePipe::disable(std::string_view what) {
  const int reason = errno;
  if (static std::atomic_flag warned; !warned.test_and_set()) {
    warn(text("tcp will copy what it could splice: ", what, ": ", errno_text(reason)));
  }
  for (Descriptor* descriptor : {&write_end_, &read_end_, &dev_null_}) *descriptor = {};
}

ssize_t SplicePipe::send(int socket, std::span<const iovec> parts, size_t total) {
  if (!write_end_ || !is_worth_splicing(parts)) return 0;
  const ssize_t piped = ::vmsplice(write_end_.get(), parts.data(), parts.size(), SPLICE_F_NONBLOCK);
  if (piped < 0 && (errno == EPERM || errno == ENOSYS)) disable("vmsplice is denied");
  if (piped <= 0) return 0;  // Some pages cannot be spliced, such as a driver's.
  const unsigned flags = SPLICE_F_NONBLOCK | (std::cmp_less(piped, total) ? SPLICE_F_MORE : 0);
  const ssize_t sent = ::splice(read_end_.get(), nullptr, socket, nullptr, piped, flags);
  const int reason = errno;
  discard(piped - std::max<ssize_t>(sent, 0));
  errno = reason;
  return sent >= 0 || reason == EAGAIN ? sent : 0;
}

void SplicePipe::discard(ssize_t bytes) {
  if (bytes == 0) return;
  // Bytes that stayed in the pipe would go to the next socket.
  if (::splice(read_end_.get(), nullptr, dev_null_.get(), nullptr, bytes, SPLICE_F_NONBLOCK) !=
      bytes) {
    disable("cannot empty its pipe");
  }
}

}  // namespace towline::sockets
