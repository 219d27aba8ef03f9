#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <atomic>
#include <functional>
#include <mutex>

#include <towline/storage/memory/memory.hpp>
#include <towline/storage/tensor/device_write_detector.hpp>
#include <towline/storage/tensor/write_trap.hpp>

namespace towline {

/// What a MovableStorage counts as a write.
enum class WriteDetection : uint8_t {
  /// Any request for a writable pointer counts as a write, though some kernels take one only to
  /// read.
  kWritablePointer,
  /// Any request for a writable pointer counts, and a baseline checksum is taken before the first
  /// such pointer is given out.
  kPointerWithBaseline,
  /// A request counts only if the bytes then change. On a GPU that is known only at the next check,
  /// but a raised version count is reported at once.
  kChangedBytes,
};

/// A PyTorch storage whose bytes can move to other memory, or be evicted for a time. Every view of
/// it follows, including those that autograd has saved, so no view can read memory that has come to
/// hold another block.
///
/// Residency makes these storages, and moves them under the streamer's lock while no thread uses
/// them. PyTorch calls `before_write` on whichever thread asks for a writable pointer. The
/// `record_stream` hook and the Python bindings report streams and aliases from any thread.
class MovableStorage final : public c10::StorageImpl {
 public:
  /// Makes an evicted storage for the given `bytes` of a layout. PyTorch always sees it as being on
  /// `device`. The first construction in a process runs `check_data_access`, which may throw.
  MovableStorage(Region bytes, const Device* device, const std::string& evicted_error);

  void release_resources() override;

  const Region& bytes() const { return bytes_; }

  /// Points the storage at its bytes in `memory`, which holds the whole layout, and which the
  /// device can reach. On a GPU, the memory belongs to this storage in the order of `stream`.
  void move_to(const Span& memory, WriteDetection detection, const std::shared_ptr<Stream>& stream);
  /// Drops the memory. Until the next move, any read or write throws an error that says
  /// `evicted_error`.
  void evict(const std::string& evicted_error);
  /// Moves the storage for the last time, to `memory` that holds just its own bytes. The storage
  /// must be evicted.
  void make_permanent(const Span& memory);
  /// Returns false after `make_permanent`, or once the program has swapped the storage's memory, as
  /// `share_memory_` does. The storage is left alone from then on.
  bool is_managed() { return _mutable_data_ptr_no_checks().get() == data_; }

  /// Returns true if the storage has been written to since it moved, or since the last call. It
  /// also makes later work on the storage's stream wait for the streams that were noted.
  bool take_write();
  /// Returns true if a checksum has been taken for `kPointerWithBaseline` since the last move.
  bool has_baseline() const { return has_baseline_; }
  /// Returns true if this storage's bytes in a copy of the whole `layout` differ from the baseline.
  /// On a GPU it waits for the stream.
  bool differs_from_baseline(const std::byte* layout);
  /// Returns true if a GPU has found a write that the last `take_write` could not yet know of.
  /// Otherwise the next `take_write` would report that write.
  bool take_late_write() { return device_writes_.take(); }
  /// Forgets a write that is known by other means, so that it is not reported twice.
  void forget_late_write() { device_writes_.forget(); }
  /// Makes `take_write` check the version count of a tensor in this storage, in the cases where a
  /// GPU would answer late. Any thread may call it.
  void watch_count(const c10::VariableVersion& count);
  /// Records a stream that uses the present memory. Any thread may call it.
  void note_stream(std::shared_ptr<Stream> stream);
  /// Records a tensor that lives as long as something outside PyTorch, such as a NumPy array, holds
  /// the present address. Any thread may call it.
  void add_external_view(const at::Tensor& view);
  /// Returns true if an external view that was added since the last move is still alive.
  bool has_external_view();

  /// Runs `call`, whose requests for writable pointers on this thread do not count as writes. It is
  /// for generated kernels, which take such a pointer to every tensor that they read.
  static void call_read_only(const std::function<void()>& call);

 private:
  void join_streams();
  bool take_changed_count();
  uint64_t checksum(const std::byte* data) const;
  void take_baseline();
  static void before_write(c10::StorageImpl* storage);
  void watch();

  const Region bytes_;
  const Device* const device_;
  std::byte* data_ = nullptr;
  WriteDetection detection_ = WriteDetection::kWritablePointer;
  bool writable_pointer_taken_ = false;
  bool has_baseline_ = false;
  uint64_t baseline_ = 0;
  std::shared_ptr<Stream> stream_;
  DeviceWriteDetector device_writes_;
  WriteTrap trap_{*this, before_write};

  /// This is false until one of the lists below is first used, which spares most storages the lock.
  std::atomic<bool> has_aliases_ = false;
  std::mutex aliases_mutex_;
  std::vector<std::shared_ptr<Stream>> other_streams_;
  /// Each watched version count, and its value when it was last checked.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> counts_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> external_views_;
};

/// Returns the tensor's storage if that is a MovableStorage which is still managed, or else null.
inline MovableStorage* movable_storage_of(const at::Tensor& tensor) {
  auto* storage = tensor.has_storage()
                      ? dynamic_cast<MovableStorage*>(tensor.storage().unsafeGetStorageImpl())
                      : nullptr;
  return storage != nullptr && storage->is_managed() ? storage : nullptr;
}

inline bool is_movable(const at::Tensor& tensor) { return movable_storage_of(tensor) != nullptr; }

/// If `alias` is in a MovableStorage, makes the alias's edits count as writes to that storage. This
/// is needed because `Tensor.data` gives an alias with a version count of its own.
void watch_alias(const at::Tensor& alias);
/// If `view` is in a MovableStorage, calls that storage's `add_external_view`.
void note_external_view(const at::Tensor& view);

}  // namespace towline
