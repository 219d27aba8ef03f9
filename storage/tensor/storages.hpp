#pragma once

#include <c10/core/Storage.h>

#include <vector>

#include <towline/common/process.hpp>
#include <towline/storage/memory/device.hpp>

// This file ties PyTorch's storages to Towline's Allocations. `borrow`, `place`, `to_device` and
// MovableStorage call it. Any thread may, and a ResizeLock is often destroyed on the thread that
// ends a transfer.

namespace towline {

/// Keeps the storages that were added to it from being resized, for as long as it lives. It does
/// not keep the storages alive.
///
/// It clears the `resizable` flag, which is the only thing that `resize_(0)` checks.
/// `Tensor.numpy()` clears the same flag, so a NumPy view that is first taken under the lock does
/// not protect its storage afterwards.
class ResizeLock {
 public:
  ResizeLock() = default;
  ResizeLock(const ResizeLock&) = delete;
  ResizeLock& operator=(const ResizeLock&) = delete;
  ~ResizeLock();

  /// Locks a storage, and returns the Allocation behind it.
  ///
  /// From then on the storage holds its memory through the Allocation. So the memory outlives any
  /// transfer, whatever becomes of the storage, and its registrations stay cached until it is
  /// really freed.
  ///
  /// Shared and pinned memory are exceptions, since PyTorch must find its own pointer in their
  /// storages. Their Allocation holds the storage instead, and lasts as long as its users. A GPU's
  /// memory is held that way too, since `record_stream` ignores a pointer that is not its
  /// allocator's own; see `cuda::adopt`.
  std::shared_ptr<Allocation> add(const c10::Storage& storage);

  /// Returns true if any lock holds the storage, as one does while a grant or a transfer uses its
  /// memory. A lock that was inherited through a fork does not count, since its user is in the
  /// parent.
  static bool is_locked(const c10::Storage& storage);

 private:
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  const ProcessMark process_;
};

/// Returns true if PyTorch knows that other processes can write to the storage's memory.
bool is_shared_memory(const c10::Storage& storage);

/// Returns a pointer to `data` that keeps `owner` alive, and in which `ResizeLock::add` finds
/// `owner` again. PyTorch sees the pointer as being on `device`, or on the CPU if `device` is null.
c10::DataPtr pointer_through(const std::shared_ptr<Allocation>& owner, void* data,
                             const Device* device = nullptr);

/// Makes `Tensor::record_stream` keep Towline's memory from being freed or refilled until the
/// stream has finished with it. PyTorch's allocator ignores memory that is not its own. Other
/// tensors are not affected.
///
/// `to_device` calls this for each GPU that it converts, on any thread, and only the first call
/// does anything. The hook runs on whichever thread calls `record_stream`.
void hook_record_stream();

/// Adds `stream` to the list, unless the list has it already.
void add_stream(std::vector<std::shared_ptr<Stream>>& streams, std::shared_ptr<Stream> stream);

}  // namespace towline
