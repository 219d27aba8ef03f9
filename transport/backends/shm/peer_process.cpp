#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <climits>

#include <towline/storage/memory/bulk_copier.hpp>
#include <towline/transport/backends/shm/grant_view.hpp>
#include <towline/transport/backends/shm/peer_process.hpp>

namespace towline::shm {

/// Copies from the other process, in as few system calls as it can.
class PeerProcess::VectoredRead {
 public:
  /// With `guarded`, each system call starts by reading the other side's sample address.
  explicit VectoredRead(PeerProcess& source, bool guarded = false)
      : source_(source), guarded_(guarded) {}

  bool failed() const { return failed_; }

  void add(void* into, Region from) {
    if (local_.count == IOV_MAX || remote_.count == IOV_MAX) flush();
    if (guarded_ && bytes_ == 0) list(&unused_, {source_.sample_, 1});
    list(into, from);
    failed_ |= !source_.readable_;
  }

  void flush() {
    if (bytes_ > 0 && !failed_) {
      const ssize_t copied = ::process_vm_readv(source_.process_, local_.parts.data(), local_.count,
                                                remote_.parts.data(), remote_.count, 0);
      failed_ = copied != static_cast<ssize_t>(bytes_);
      // A fault concerns only these pages, such as a driver's, and ENOMEM only this call. Any other
      // error means that the process cannot be read at all.
      if (copied < 0 && errno != EFAULT && errno != ENOMEM) source_.readable_ = false;
    }
    local_.count = remote_.count = bytes_ = 0;
  }

 private:
  struct IovecList {
    std::array<iovec, IOV_MAX> parts;
    size_t count = 0;

    void add(void* data, size_t size) {
      iovec* last = count == 0 ? nullptr : &parts[count - 1];
      if (last != nullptr && reinterpret_cast<uintptr_t>(last->iov_base) + last->iov_len ==
                                 reinterpret_cast<uintptr_t>(data)) {
        last->iov_len += size;
      } else {
        parts[count++] = {data, size};
      }
    }
  };

  void list(void* into, Region from) {
    local_.add(into, from.size);
    remote_.add(from.pointer(), from.size);
    bytes_ += from.size;
  }

  PeerProcess& source_;
  const bool guarded_;
  std::byte unused_{};
  IovecList local_;
  IovecList remote_;
  uint64_t bytes_ = 0;
  bool failed_ = false;
};

PeerProcess::PeerProcess(pid_t process, Descriptor fence_socket, uint64_t sample,
                         std::unique_ptr<GuardPage> guard)
    : process_(process),
      exited_(static_cast<int>(::syscall(SYS_pidfd_open, process, 0))),
      fence_socket_(std::move(fence_socket)),
      sample_(sample),
      guard_(std::move(guard)) {
  std::byte copy{};
  VectoredRead probe(*this);
  probe.add(&copy, {sample, 1});
  probe.flush();
  readable_ = !probe.failed();
}

uint64_t PeerProcess::sample_address() {
  static constexpr std::byte kSample{};
  return reinterpret_cast<uintptr_t>(&kSample);
}

PeerProcess::Outcome PeerProcess::read(const Slice& slice) {
  const auto& view = std::any_cast<const GrantView&>(slice.job->lease()->keys);
  BulkCopier copier(slice.job->batch().plan.nbytes());
  const bool maps = !slice.job->batch().once || !readable_;
  VectoredRead reads(*this);
  // Most pieces lie in the range that an earlier one found, which starts at the offset `found_at`.
  GrantView::SourceRange found{};
  uint64_t found_at = 0;
  for (SegmentCursor cursor(slice); !cursor.done() && !reads.failed();) {
    const auto [local, remote] = cursor.step();
    if (remote - found_at >= found.at_target.size) found = view.at(found_at = remote);
    const uint64_t skipped = remote - found_at;
    const uint64_t size = std::min(local.size(), found.at_target.size - skipped);
    if (found.mapped != nullptr && maps) {
      copier.copy(local.data(), found.mapped + skipped, size);
    } else {
      reads.add(local.data(), {found.at_target.start + skipped, size});
    }
    cursor.advance(size);
  }
  copier.finish();
  return finish_copy(reads);
}

PeerProcess::Outcome PeerProcess::fetch(std::span<const iovec> into,
                                        std::span<const Region> sources) {
  // A request that was given up long ago must not bring in what its buffer holds by now.
  if (is_fenced()) return Outcome::kFenced;
  VectoredRead reads(*this, true);
  uint64_t filled = 0;
  for (Region source : sources) {
    while (source.size > 0) {
      const uint64_t size = std::min(source.size, into.front().iov_len - filled);
      reads.add(static_cast<std::byte*>(into.front().iov_base) + filled, {source.start, size});
      source = {source.start + size, source.size - size};
      filled += size;
      if (filled < into.front().iov_len) continue;
      into = into.subspan(1);
      filled = 0;
    }
  }
  return finish_copy(reads);
}

PeerProcess::Outcome PeerProcess::finish_copy(VectoredRead& reads) {
  reads.flush();
  if (is_fenced()) return Outcome::kFenced;
  if (reads.failed()) return readable_ ? Outcome::kUnable : Outcome::kDenied;
  return Outcome::kCopied;
}

bool PeerProcess::is_fenced() const {
  std::atomic_thread_fence(std::memory_order_acquire);  // The copy must come before this check.
  std::array<pollfd, 2> watched{{{fence_socket_.get(), POLLRDHUP, 0}, {exited_.get(), POLLIN, 0}}};
  while (true) {
    const int ready = ::poll(watched.data(), watched.size(), 0);
    if (ready >= 0 || errno != EINTR) return ready != 0;
  }
}

void PeerProcess::fence() {
  ::shutdown(fence_socket_.get(), SHUT_RDWR);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

}  // namespace towline::shm
