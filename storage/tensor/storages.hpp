#pragma once

#include <c10/core/Storage.h>

#include <vector>

#include <towline/common/process.hpp>
#include <towline/storage/memory/device.hpp>

// The bridge between PyTorch's storages and Allocations.

namespace towline {

/// While it lives, the storages that were added cannot be resized. It does not keep them alive.
///
/// It borrows the flag that `Tensor.numpy()` also clears, since `resize_(0)` heeds nothing else. So
/// a NumPy view that is first taken under the lock does not guard its storage afterwards.
class ResizeLock {
 public:
  ResizeLock() = default;
  ResizeLock(const ResizeLock&) = delete;
  ResizeLock& operator=(const ResizeLock&) = delete;
  ~ResizeLock();

  /// Returns the Allocation behind a storage.
  ///
  /// The memory changes hands: from then on the storage holds it through the Allocation. So it
  /// outlives any transfer whatever becomes of the storage, and its registrations stay cached until
  /// it is really freed. Shared and pinned memory are the exceptions, since PyTorch must find its
  /// own pointer in their storages. They are held through the storage, by an Allocation that lasts
  /// as long as its users. A GPU's memory is held through the storage too, since `record_stream`
  /// ignores a pointer that is not its allocator's own; see `cuda::adopt`.
  std::shared_ptr<Allocation> add(const c10::Storage& storage);

  /// Whether any lock has the storage, as it does while a grant or a transfer uses its memory.
  /// A lock that was inherited through a fork does not count, since its user is in the parent.
  static bool is_locked(const c10::Storage& storage);

 private:
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  const ProcessMark process_;
};

/// A pointer that holds `owner`, and in which `ResizeLock::add` finds it again. PyTorch takes it to
/// be on `device`, or for null on the CPU.
c10::DataPtr pointer_through(const std::shared_ptr<Allocation>& owner, void* data,
                             const Device* device = nullptr);

/// Whether the storage's pointer came from `pointer_through`.
bool is_held_through_owner(const c10::Storage& storage);

/// When such a storage lets go of its memory, the owner is kept until `stream` has done the work
/// that it has by then. The thread that drops the storage does not wait for that.
void keep_for_stream(const c10::Storage& storage, std::shared_ptr<Stream> stream);

/// Adds `stream` to the list, unless that has it already.
void add_stream(std::vector<std::shared_ptr<Stream>>& streams, std::shared_ptr<Stream> stream);

}  // namespace towline
