#pragma once

#include <optional>

#include <towline/storage/layout/adjacent.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// Points one block's live tensors, and every view of them, at any copy of the block's layout, or
/// makes placeholders of them. A placeholder has its tensor's shape, dtype and device, and throws
/// when its values are read or written. A tensor whose data the program replaces is left alone from
/// then on.
///
/// PlacedWeights owns a Residency for each streamed block. It, StreamerState and HostEditTracker
/// call the Residency on whichever thread holds the streamer's lock, while no thread uses the
/// tensors.
class Residency {
 public:
  /// Turns the tensors into placeholders on `device`, each shaped as the entry of the same name in
  /// `layout`. Using a placeholder throws `evicted_error`. If the constructor throws, the tensors
  /// are unchanged.
  Residency(const NamedTensors& tensors, const Layout& layout, const Adjacent& adjacent,
            Device* device, std::string evicted_error);

  /// Points the tensors into `memory`, which is one span that holds the layout. For a GPU, `memory`
  /// may be pinned host memory.
  void attach(const Memory& memory, WriteDetection detection = WriteDetection::kWritablePointer);
  /// Makes placeholders of the tensors again, and lets go of the memory.
  void evict();

  /// Returns the name of a tensor that has been changed in place since `attach` or the last call,
  /// if there is one. A write through a pointer that was taken before `attach` is not seen.
  std::optional<std::string> take_edit();
  /// With `kChangedBytes` on a GPU, a write that raised no version count is normally reported only
  /// by the next `take_edit`. This call waits for the GPU, and returns the name of a tensor that
  /// had such a write, or null.
  const std::string* take_late_edit() { return find_name_where(&MovableStorage::take_late_write); }

  struct EditedRegions {
    /// The bytes of the storages that were changed only in the attached memory.
    std::vector<Region> regions;
    /// The name of a tensor that was changed in both copies, or null.
    const std::string* conflict = nullptr;
  };
  /// Returns what may be copied back to `host_copy`, from which the attached memory was filled, and
  /// which the program may have changed since. Call it after an `attach` with
  /// `kPointerWithBaseline`.
  EditedRegions edits_against(const Memory& host_copy) const;

  /// Returns the tensors whose data the program has not replaced.
  NamedTensors tensors() const;
  /// Returns the name of a tensor whose data the program has replaced, or null.
  const std::string* find_replaced() const;

  /// Returns the name of a tensor that has a live DLPack or NumPy view made since `attach`, or
  /// null.
  const std::string* find_external_view() const {
    return find_name_where(&MovableStorage::has_external_view);
  }

  /// Returns true if `tensor` is one of this object's tensors, or a view of one.
  bool manages(const at::Tensor& tensor) const;
  /// Returns views like `tensors` that point into `copy`, which is one span that holds the layout.
  /// `manages` must be true for each of the tensors.
  static NamedTensors views_in(const Memory& copy, const NamedTensors& tensors);
  /// Gives a managed tensor memory of its own, with its values from `copy`, and leaves the tensor
  /// alone from then on. Returns the size of that memory.
  static uint64_t make_resident(const at::Tensor& tensor, const Memory& copy);

 private:
  struct TrackedTensor {
    std::string name;
    at::Tensor tensor;
    c10::StorageImpl* storage;
    uint32_t version = 0;

    bool replaced() const { return tensor.storage().unsafeGetStorageImpl() != storage; }
  };

  const std::string* name_in(const MovableStorage& storage) const;
  const std::string* find_name_where(bool (MovableStorage::*test)()) const;

  Device* device_;
  std::vector<c10::intrusive_ptr<MovableStorage>> storages_;
  std::vector<TrackedTensor> tracked_;
  uint64_t nbytes_;
  /// The address at which the layout starts, or null while the tensors are placeholders.
  const std::byte* start_ = nullptr;
  std::string evicted_error_;
};

}  // namespace towline
