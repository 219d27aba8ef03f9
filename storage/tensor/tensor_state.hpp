#pragma once

#include <towline/storage/memory/memory.hpp>
#include <towline/storage/tensor/tensors.hpp>

// These functions read and change what PyTorch keeps about a tensor beside its bytes and their
// layout, such as its version count. `borrow`, Arena, Residency, `cat`, the streamer and the
// loaders call them on the caller's thread. They take no lock.

namespace towline {

/// Returns true if the tensor has a conjugation or negation that has not been applied to its bytes.
inline bool is_lazy(const at::Tensor& tensor) { return tensor.is_conj() || tensor.is_neg(); }

/// Returns true if Towline's autograd functions can take the tensor. It must be strided, not a
/// subclass, and not under forward-mode autograd or `torch.func`.
bool is_plain(const at::Tensor& tensor);

inline NamedTensors only_on_meta(NamedTensors tensors) {
  std::erase_if(tensors, [](const auto& named) { return !named.second.is_meta(); });
  return tensors;
}

/// Returns the handle of the tensor's version count, which its views share.
inline const c10::VariableVersion& count_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

/// Returns PyTorch's count of the in-place changes to the tensor. Returns 0 for a tensor that was
/// made under inference mode, which has no count.
inline uint32_t version_of(const at::Tensor& tensor) {
  return count_of(tensor).enabled() ? count_of(tensor).current_version() : 0;
}

/// Raises the tensors' version counts, so that autograd refuses a backward pass through their old
/// values.
void note_change(const NamedTensors& tensors);

/// Raises tensors' version counts whenever a transfer overwrites their memory. It holds the counts,
/// and not the tensors.
class VersionCounts : public MemoryLender {
 public:
  void reserve(size_t count) { counts_.reserve(count); }
  void add(const at::Tensor& tensor);
  void note_write() const override;

 private:
  mutable std::vector<c10::VariableVersion> counts_;
};

/// Turns a tensor that was made under inference mode into an ordinary one, so that its edits are
/// counted.
void give_version_count(const at::Tensor& tensor);

}  // namespace towline
