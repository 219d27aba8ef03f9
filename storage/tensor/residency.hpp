#pragma once

#include <optional>

#include <towline/storage/tensor/storages.hpp>
#include <towline/storage/tensor/tensors.hpp>

namespace towline {

/// Swaps live tensors between memory and placeholders. They stay the same objects, so modules,
/// optimisers and ties are undisturbed. One thread at a time, and none may be using the tensors.
///
/// A placeholder has its tensor's shape, dtype and device, and throws when its values are read or
/// written. A tensor whose data the program has replaced since the last swap is left alone.
class Residency {
 public:
  /// Changes nothing yet. `absence` is what a placeholder's error says.
  Residency(NamedTensors tensors, std::string absence);

  /// Points each tensor at its namesake in `slot`, which is one allocation.
  /// All or nothing: after a missing name or another dtype or shape, all are as they were.
  void attach(const TensorSet& slot);

  /// Makes placeholders of the tensors. Views of the slot that were taken from them become
  /// placeholders too, so nothing reads the slot once it holds something else. Tensors that
  /// are not in a slot become placeholders on `device`.
  void evict(c10::Device device = c10::kCPU);

  /// Moves the tensors to the `meta` device.
  void forget();

  /// The name of a tensor that has been changed in place since the last swap, if any. A change of
  /// shape, strides or dtype is undone. A change of values is seen through PyTorch's version count,
  /// which misses writes through `.data` and to tensors made under inference mode.
  std::optional<std::string> find_edit();

 private:
  /// All that a swap changes in a tensor.
  struct Binding {
    Placement placement;
    caffe2::TypeMeta dtype;
    bool conj = false;
    bool neg = false;

    static Binding of(const at::Tensor& tensor);
    bool describes(const at::Tensor& tensor) const;
    void apply(const at::Tensor& tensor) const;
  };

  struct Member {
    std::string name;
    at::Tensor tensor;
    /// What the last swap gave it. Until the first, it has no storage.
    Binding given = {};
    uint32_t version = 0;

    c10::StorageImpl* given_storage() const {
      return given.placement.storage.unsafeGetStorageImpl();
    }
    bool replaced() const {
      return given_storage() != nullptr &&
             tensor.storage().unsafeGetStorageImpl() != given_storage();
    }
  };

  void give_empty_storages(c10::Device device);

  std::vector<Member> members_;
  std::string absence_;
  bool attached_ = false;
};

}  // namespace towline
