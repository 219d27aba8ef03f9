#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <atomic>
#include <mutex>

#include <towline/storage/memory/memory.hpp>
#include <towline/storage/tensor/device_write_detector.hpp>
#include <towline/storage/tensor/write_trap.hpp>

namespace towline {

/// How closely to watch for writes.
enum class WriteDetection : uint8_t {
  /// A writable pointer counts as a write, though some kernels take one only to read.
  kWritablePointer,
  /// The same, but a checksum is taken before the first such pointer is given out.
  kPointerWithBaseline,
  /// Bytes must have changed too. On a GPU that is known only when they are next asked about, but
  /// version counts tell at once.
  kChangedBytes,
};

/// A storage whose bytes move, or are absent for a time. Every view of it follows, those that
/// autograd has saved too, so none can read memory that has come to hold something else.
/// One thread at a time may move it, while none uses it.
class MovableStorage final : public c10::StorageImpl {
 public:
  /// For those `bytes` of a layout. To PyTorch it is always on `device`. It starts absent.
  MovableStorage(Region bytes, const Device* device, const std::string& evicted_error);

  void release_resources() override;

  const Region& bytes() const { return bytes_; }

  /// `memory` holds the whole layout, and the device reaches it. On a GPU, `stream` is the one in
  /// whose order the memory is this storage's.
  void move_to(const Span& memory, WriteDetection detection, const std::shared_ptr<Stream>& stream);
  /// Until it moves again, reading or writing it throws an error that says `evicted_error`.
  void evict(const std::string& evicted_error);
  /// Moves it for the last time, to `memory` that holds just its own bytes. It must be absent.
  void make_permanent(const Span& memory);
  /// False once it has settled, or the program has swapped its memory, as `share_memory_` does. It
  /// is then left alone.
  bool is_managed() { return _mutable_data_ptr_no_checks().get() == data_; }

  /// Whether it has been written to since it moved, or since the last call. The stream's later work
  /// waits for the streams that were noted.
  bool take_write();
  /// Whether a checksum has been taken for `kPointerWithBaseline` since it moved.
  bool has_baseline() const { return has_baseline_; }
  /// Whether its bytes in a copy of the whole `layout` differ from that checksum. On a
  /// GPU it waits for the stream.
  bool differs_from_baseline(const std::byte* layout);
  /// Whether a GPU has found a write that the last `take_write` could not yet know of. The next one
  /// would say so too.
  bool take_late_write() { return device_writes_.take(); }
  /// For a write that is known by other means, so that it is not reported again.
  void forget_late_write() { device_writes_.forget(); }
  /// Makes `take_write` heed the version count of a tensor in it, where a GPU would answer late.
  /// Any thread may call it.
  void watch_count(const c10::VariableVersion& count);
  /// Notes a stream that uses the present memory. Any thread may call it.
  void note_stream(std::shared_ptr<Stream> stream);
  /// Notes a tensor that lives as long as something holds the present address. Any thread may call
  /// it.
  void add_external_view(const at::Tensor& view);
  /// Whether one that was noted since the last move still lives.
  bool has_external_view();

 private:
  bool compares_on_device() const {
    return detection_ == WriteDetection::kChangedBytes && device_ != nullptr;
  }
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

  /// False until one of the lists below is first used, which spares most storages the lock.
  std::atomic<bool> has_aliases_ = false;
  std::mutex aliases_mutex_;
  std::vector<std::shared_ptr<Stream>> other_streams_;
  /// Each count, and its value when it was last looked at.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> counts_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> external_views_;
};

/// The tensor's storage, if that is such a storage and still moves.
inline MovableStorage* movable_storage_of(const at::Tensor& tensor) {
  auto* storage = tensor.has_storage()
                      ? dynamic_cast<MovableStorage*>(tensor.storage().unsafeGetStorageImpl())
                      : nullptr;
  return storage != nullptr && storage->is_managed() ? storage : nullptr;
}

inline bool is_movable(const at::Tensor& tensor) { return movable_storage_of(tensor) != nullptr; }

/// `Tensor.data` gives an alias with a version count of its own. If `alias` is in such a storage,
/// this makes its edits count as that storage's.
void watch_alias(const at::Tensor& alias);
/// If `view` is in such a storage, calls that storage's `add_external_view`.
void note_borrower(const at::Tensor& view);

}  // namespace towline
