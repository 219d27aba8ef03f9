#pragma once

#include <atomic>

#include <towline/common/descriptor.hpp>
#include <towline/transport/backends/shm/guard_page.hpp>
#include <towline/transport/backends/socket/direct_copier.hpp>

namespace towline::shm {

/// The process at the other end of a `shm` link, as a place to copy from. `ShmBackend` makes one
/// for each side, and that side's `Requester`s or `Responder`s copy through it on their lanes. Any
/// thread may use it.
///
/// A copy is one-sided, so its source cannot stop it. Instead the source shuts down the fence
/// socket before it reuses its memory, and a copy counts only if that socket is still open
/// afterwards.
class PeerProcess final : public sockets::DirectCopier {
 public:
  /// `sample` is an address in the other process to try reading: the target's `sample_address`, or
  /// the initiator's guard page. Only the initiator passes a `guard`.
  PeerProcess(pid_t process, Descriptor fence_socket, uint64_t sample,
              std::unique_ptr<GuardPage> guard = nullptr);

  /// Returns an address that another process can try to read.
  static uint64_t sample_address();

  const Descriptor& fence_socket() const { return fence_socket_; }
  /// Returns true if the system lets this process read the other's ordinary memory.
  bool is_readable() const { return readable_; }

  /// Returns true once the other side has fenced this one, or has exited.
  bool is_fenced() const;

  Outcome read(const Slice& slice) override;
  bool target_can_fetch() const override { return target_can_fetch_; }
  void stop_fetches() override { target_can_fetch_ = false; }
  Outcome fetch(std::span<const iovec> into, std::span<const Region> sources) override;
  void fence() override;
  void abandon_fetches() override { guard_->protect(); }

 private:
  class VectoredRead;

  Outcome finish_copy(VectoredRead& reads);

  const pid_t process_;
  /// This pidfd turns readable when the process exits, after which its id may name another process.
  const Descriptor exited_;
  const Descriptor fence_socket_;
  const uint64_t sample_;
  const std::unique_ptr<GuardPage> guard_;
  std::atomic<bool> readable_ = true;
  std::atomic<bool> target_can_fetch_ = true;
};

}  // namespace towline::shm
