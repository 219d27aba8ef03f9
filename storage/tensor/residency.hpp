#pragma once

#include <optional>

#include <towline/storage/layout/adjacent.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// Moves live tensors, and every view of them, between copies of one layout, or makes placeholders
/// of them. One thread at a time, and none may be using the tensors.
///
/// A placeholder has its tensor's shape, dtype and device, and throws when its values are read or
/// written. A tensor whose data the program replaces is left alone from then on.
class Residency {
 public:
  /// Makes placeholders on `device` of the tensors, each shaped as its namesake in `layout`.
  /// `evicted_error` is what their error says. If it throws, they are as they were.
  Residency(const NamedTensors& tensors, const Layout& layout, const Adjacent& adjacent,
            Device* device, std::string evicted_error);

  /// Points the tensors into `memory`, which is one span that holds the layout. For a GPU it may
  /// be pinned host memory.
  void attach(const Memory& memory, WriteDetection detection = WriteDetection::kWritablePointer);
  /// Makes placeholders of them again, and lets go of the memory.
  void evict();

  /// The name of a tensor that has been changed in place since `attach` or the last call, if any.
  /// No write is seen through a pointer that was taken before `attach`.
  std::optional<std::string> take_edit();
  /// With `kChangedBytes` on a GPU, a write that raised no version count is left for the next
  /// `take_edit` to report. This waits for the GPU, and reports it instead.
  std::optional<std::string> take_late_edit();

  struct EditedRegions {
    /// The bytes of the storages that were changed here alone.
    std::vector<Region> regions;
    /// The name of a tensor that was changed on both sides, if any.
    const std::string* conflict = nullptr;
  };
  /// After an `attach` with `kPointerWithBaseline`, says what may be copied back to `host_copy`,
  /// from which the attached memory was filled, and which the program may have changed since.
  EditedRegions edits_against(const Memory& host_copy) const;

  /// Those that have not been replaced.
  NamedTensors tensors() const;
  /// The name of one that has, if any.
  const std::string* find_replaced() const;

  /// The name of one whose address has been lent since `attach`, to a borrower that still lives.
  const std::string* find_external_view() const {
    return find_name_where(&MovableStorage::has_external_view);
  }

  /// Whether `tensor` is one of these, or a view of one.
  bool manages(const at::Tensor& tensor) const;
  /// The same views of `copy`, which is one span that holds the layout. It must move them all.
  static NamedTensors views_in(const Memory& copy, const NamedTensors& tensors);
  /// Gives such a tensor its values from `copy`, in memory of its own, and leaves it alone from
  /// then on. Returns the bytes that this takes.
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
  /// Where the layout starts while it is attached.
  const std::byte* start_ = nullptr;
  std::string evicted_error_;
  bool attached_ = false;
};

}  // namespace towline
