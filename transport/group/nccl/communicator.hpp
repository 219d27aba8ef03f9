#pragma once

#include <functional>
#include <mutex>

#include <towline/storage/memory/device.hpp>
#include <towline/transport/group.hpp>

struct ncclComm;

namespace towline::nccl {

/// Returns a string such as "NCCL 2.28.9". Throws if NCCL is not installed, or this build lacks it.
std::string version();

/// The size of the id that one rank makes with `make_id`, and all pass to their Communicator.
inline constexpr int64_t kIdBytes = 128;
void make_id(Device& device, std::span<std::byte> id);

/// Returns whether `Communicator::all_reduce` takes that dtype.
bool can_reduce(DType dtype);

/// A non-blocking NCCL communicator. `Mesh` owns it, and `Collective` calls it on the thread that
/// runs the collective. Only one thread may use it at a time, but any may call `abort`.
///
/// Each call works on the thread's current stream, and returns when that work is done. Meanwhile it
/// polls NCCL and CUDA, and calls `check_abort`, which ends the wait by throwing. A call that
/// throws has aborted the communicator, which can then only be destroyed.
class Communicator {
 public:
  using AbortCheck = std::function<void()>;

  /// One allocation of the device, and the rank that it goes to or comes from.
  struct RankBuffer {
    int rank;
    Memory bytes;
  };

  Communicator(Device& device, std::span<const std::byte> id, int rank, int size,
               const AbortCheck& check_abort);

  Device& device() const { return device_; }

  void exchange(std::span<const RankBuffer> send, std::span<const RankBuffer> receive,
                const AbortCheck& check_abort);
  /// Reduces the tensors in place. They must be row-major, and lie in one allocation of the device.
  void all_reduce(const TensorSet& tensors, Reduction reduction, const AbortCheck& check_abort);

  /// Begins an exchange, and returns a mark that is reached when it has ended.
  std::shared_ptr<const Mark> launch_exchange(std::span<const RankBuffer> send,
                                              std::span<const RankBuffer> receive,
                                              const AbortCheck& check_abort);
  /// Polls until NCCL has no call in progress and `done` returns true.
  void wait_until(const std::function<bool()>& done, const AbortCheck& check_abort);
  /// Ends this rank's kernels. Every later call throws.
  void abort();

 private:
  /// Fuses what `post` asks for into one operation, and returns a mark for its end.
  std::shared_ptr<const Mark> launch(const AbortCheck& check_abort,
                                     const std::function<void(void* stream)>& post);
  /// Calls NCCL, unless the communicator has been aborted.
  void while_alive(const AbortCheck& check_abort, const std::function<void()>& call);

  Device& device_;
  std::mutex mutex_;
  std::shared_ptr<ncclComm> handle_;
};

}  // namespace towline::nccl
