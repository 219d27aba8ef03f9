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
  using Watch = std::function<void()>;

  /// One allocation of the device, and the rank that it goes to or comes from.
  struct Parcel {
    int rank;
    Memory bytes;
  };

  Communicator(Device& device, std::span<const std::byte> id, int rank, int size,
               const Watch& watch);

  Device& device() const { return device_; }

  void exchange(std::span<const Parcel> send, std::span<const Parcel> receive, const Watch& watch);
  /// In place, on row-major tensors in one allocation of the device.
  void all_reduce(const TensorSet& tensors, Reduction reduction, const Watch& watch);

 private:
  /// Fuses what `post` asks for into one operation, and waits for it.
  void run(const std::function<void(void* stream)>& post, const Watch& watch);
  /// Until NCCL has no call in progress, and `done`.
  void poll(const std::function<bool()>& done, const Watch& watch);

  Device& device_;
  std::shared_ptr<ncclComm> handle_;
};

}  // namespace towline::nccl
