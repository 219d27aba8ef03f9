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

// A larger one is no faster, and all of a user's pipes share one quota.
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

SplicePipe::SplicePipe() : drain_(::open("/dev/null", O_WRONLY | O_CLOEXEC)) {
  std::array<int, 2> ends{-1, -1};
  const bool made = drain_ && ::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0;
  exit_ = Descriptor(ends[0]);
  entry_ = Descriptor(ends[1]);
  // A user who has too many pipes gets tiny ones, which would be slower than copying.
  if (!made || ::fcntl(entry_.get(), F_SETPIPE_SZ, kPipeBytes) < 0) give_up("cannot have a pipe");
}

void SplicePipe::give_up(std::string_view what) {
  const int reason = errno;
  if (static std::atomic_flag warned; !warned.test_and_set()) {
    warn(text("tcp will copy what it could splice: ", what, ": ", errno_text(reason)));
  }
  for (Descriptor* descriptor : {&entry_, &exit_, &drain_}) *descriptor = {};
}

ssize_t SplicePipe::send(int socket, std::span<const iovec> parts, size_t total) {
  if (!entry_ || !is_worth_splicing(parts)) return 0;
  const ssize_t lent = ::vmsplice(entry_.get(), parts.data(), parts.size(), SPLICE_F_NONBLOCK);
  if (lent < 0 && (errno == EPERM || errno == ENOSYS)) give_up("vmsplice is denied");
  if (lent <= 0) return 0;  // Such as for a driver's memory.
  const unsigned flags = SPLICE_F_NONBLOCK | (std::cmp_less(lent, total) ? SPLICE_F_MORE : 0);
  const ssize_t sent = ::splice(exit_.get(), nullptr, socket, nullptr, lent, flags);
  const int reason = errno;
  discard(lent - std::max<ssize_t>(sent, 0));
  errno = reason;
  return sent >= 0 || reason == EAGAIN ? sent : 0;
}

void SplicePipe::discard(ssize_t bytes) {
  if (bytes == 0) return;
  // What stayed in the pipe would go to the next socket.
  if (::splice(exit_.get(), nullptr, drain_.get(), nullptr, bytes, SPLICE_F_NONBLOCK) != bytes) {
    give_up("cannot empty its pipe");
  }
}

}  // namespace towline::sockets
