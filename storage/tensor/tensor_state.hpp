#pragma once

#include <towline/storage/memory/memory.hpp>
#include <towline/storage/tensor/tensors.hpp>

// What PyTorch keeps about a tensor, beside its bytes and their layout.

namespace towline {

/// Whether it is a conjugate or a negation that has not been applied to its bytes.
inline bool is_lazy(const at::Tensor& tensor) { return tensor.is_conj() || tensor.is_neg(); }

/// Whether an autograd function of ours can take it: it is strided, and neither a subclass nor
/// under forward-mode or `torch.func`.
bool is_plain(const at::Tensor& tensor);

inline NamedTensors only_on_meta(NamedTensors tensors) {
  std::erase_if(tensors, [](const auto& named) { return !named.second.is_meta(); });
  return tensors;
}

/// Returns the handle of the tensor's version count, which its views share.
inline const c10::VariableVersion& count_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

/// PyTorch's count of the in-place changes to it. A tensor made under inference mode has none.
inline uint32_t version_of(const at::Tensor& tensor) {
  return count_of(tensor).enabled() ? count_of(tensor).current_version() : 0;
}

/// Makes autograd refuse a backward pass through the values that they have had until now.
void note_change(const NamedTensors& tensors);

/// Does the same whenever the memory that it lends is overwritten. It holds the tensors' version
/// counts, and not the tensors.
class VersionCounts : public MemoryLender {
 public:
  void reserve(size_t count) { counts_.reserve(count); }
  void add(const at::Tensor& tensor);
  void note_write() const override;

 private:
  mutable std::vector<c10::VariableVersion> counts_;
};

/// Makes an ordinary tensor of one that was made under inference mode, so that its edits count.
void give_version_count(const at::Tensor& tensor);

}  // namespace towline
