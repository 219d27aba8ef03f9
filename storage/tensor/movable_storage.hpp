#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <mutex>

#include <towline/storage/memory/memory.hpp>

namespace towline {

/// Whether a storage can be told of each request for a writable pointer. Older PyTorch cannot.
template <class Storage = c10::StorageImpl>
inline constexpr bool kSeesEveryWrite = requires(Storage& storage) { storage.has_materializer(); };

/// How closely to watch for writes.
enum class Vigilance : uint8_t {
  /// A writable pointer counts as a write, though some kernels take one only to read.
  kSuspect,
  /// Bytes must have changed too. That is only checked in host memory. Elsewhere only version
  /// counts tell.
  kProve,
};

/// A storage whose bytes move, or are absent for a time. Every view of it follows, those that
/// autograd has saved too, so none can read memory that has come to hold something else.
/// One thread at a time may move it, while none uses it.
class MovableStorage final : public c10::StorageImpl {
 public:
  /// For those `bytes` of a layout. To PyTorch it is always on `device`. It starts absent.
  MovableStorage(Region bytes, const Device* device, const std::string& absence);

  const Region& bytes() const { return bytes_; }

  /// `memory` holds the whole layout, and the device reaches it.
  void move_to(const Span& memory, Vigilance vigilance);
  /// Until it moves again, reading or writing it throws an error that says `absence`.
  void withdraw(const std::string& absence);
  /// Moves it for the last time, to `memory` that holds just its own bytes. It must be absent.
  void settle_in(const Span& memory);
  /// False once it has settled, or the program has swapped its memory, as `share_memory_` does. It
  /// is then left alone.
  bool is_ours() { return _mutable_data_ptr_no_checks().get() == data_; }

  /// Whether it has been written to since it moved, or since the last call.
  bool take_write();
  /// Makes `take_write` heed the version count of a tensor in it, where requests for a pointer
  /// cannot tell. Any thread may call it.
  void watch_count(const c10::VariableVersion& count);
  /// Notes a tensor that lives as long as something holds the present address. Any thread may call
  /// it.
  void lend_to(const at::Tensor& borrower);
  /// Whether one that was noted since the last move still lives.
  bool is_lent();

 private:
  bool hears_of_pointers() const;
  bool take_changed_count();
  uint64_t checksum() const;
  static void before_write(c10::StorageImpl* storage);
  void watch();

  const Region bytes_;
  const Device* const device_;
  std::byte* data_ = nullptr;
  Vigilance vigilance_ = Vigilance::kSuspect;
  bool writable_pointer_taken_ = false;
  uint64_t checksum_before_ = 0;

  std::mutex aliases_mutex_;
  /// Each count, and its value when it was last looked at.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> counts_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> borrowers_;
};

/// Whether the tensor is in such a storage, which still moves.
inline bool is_movable(const at::Tensor& tensor) {
  auto* storage = tensor.has_storage()
                      ? dynamic_cast<MovableStorage*>(tensor.storage().unsafeGetStorageImpl())
                      : nullptr;
  return storage != nullptr && storage->is_ours();
}

/// `Tensor.data` gives an alias with a version count of its own. If `alias` is in such a storage,
/// this makes its edits count as that storage's.
void watch_alias(const at::Tensor& alias);
/// If `borrower` is in such a storage, calls that storage's `lend_to`.
void note_borrower(const at::Tensor& borrower);

}  // namespace towline
