#pragma once

#include <functional>

#include <towline/storage/memory/device.hpp>
#include <towline/transport/group.hpp>

struct ncclComm;

namespace towline::nccl {

/// "NCCL 2.28.9". Throws when it is not installed, or this build has none.
std::string version();

/// What one rank makes, and all pass to their Communicator.
inline constexpr int64_t kIdBytes = 128;
void make_id(Device& device, std::span<std::byte> id);

/// Whether `all_reduce` takes that type.
bool can_reduce(DType dtype);

/// A non-blocking NCCL communicator. One thread at a time.
///
/// Each call works on the thread's current stream, and returns when that work is done. Meanwhile it
/// polls NCCL and CUDA, and calls `watch`, which ends the wait by throwing. A call that throws has
/// aborted the communicator, which can then only be destroyed.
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
  /// In place, on row-major tensors in one allocation of the device.
  void all_reduce(const TensorSet& tensors, Reduction reduction, const AbortCheck& check_abort);

 private:
  /// Fuses what `post` asks for into one operation, and waits for it.
  void run(const AbortCheck& check_abort, const std::function<void(void* stream)>& post);
  /// Until NCCL has no call in progress, and `done`.
  void poll(const std::function<bool()>& done, const AbortCheck& check_abort);

  Device& device_;
  std::shared_ptr<ncclComm> handle_;
};

}  // namespace towline::nccl
