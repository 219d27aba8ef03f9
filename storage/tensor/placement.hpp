#pragma once

#include <functional>

#include <towline/storage/layout/adjacent.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/tensor/tensors.hpp>

// These functions put PyTorch's tensors where a layout says. Existing tensors stay the same
// objects, so modules, optimisers and ties are undisturbed.
//
// Arena, Residency, PlacedWeights, the loaders in engine/reload and the Python bindings call them,
// on the caller's thread. No other thread may be using the tensors meanwhile.

namespace towline {

/// The storage and the element offset at which one entry of a layout starts.
struct Placement {
  c10::Storage storage;
  int64_t storage_offset = 0;
};

/// Returns a placement for each entry. `make` supplies one storage for the bytes of each extent, or
/// of each list of `adjacent` tensors. So aliases share a storage, and saving one tensor does not
/// save the others.
std::vector<Placement> place(const Layout& layout, const Adjacent& adjacent,
                             const std::function<c10::Storage(Region)>& make);

/// Returns placements for tensors that lie in one allocation, which the storages keep alive.
std::vector<Placement> place(const TensorSet& tensors, const Adjacent& adjacent = {});

/// Makes a new tensor for each entry. They are ordinary tensors even under inference mode, which
/// they usually outlive.
NamedTensors make_tensors(const Layout& layout, const std::vector<Placement>& placements);

/// Gives each tensor the dtype, shape, strides and place of the entry with the same name. If this
/// throws, no tensor has changed. A gradient follows its tensor to another device, and is dropped
/// if it no longer fits.
void rebind(const NamedTensors& tensors, const Layout& layout,
            const std::vector<Placement>& placements);

/// Copies each tensor to the entry of the same name in `set`, unless the tensor lies there already.
/// `set` must be one span.
void copy_if_elsewhere(const NamedTensors& tensors, const TensorSet& set);

/// Points `view` into the storage that `base` has now, at `offset` of the view's own elements. The
/// view keeps its shape and strides, or takes those of `base` if `mirrors` is true.
void rebind_view(const at::Tensor& view, const at::Tensor& base, int64_t offset, bool mirrors);

/// Moves tensors to the `meta` device, without reading them.
void rebind_to_meta(const NamedTensors& tensors);

/// Copies each tensor, or group of aliases, to an ordinary storage of its own on `device`, and
/// rebinds it. A tensor that packing compacted gets back the strides that it had in `before`.
void unpack(const NamedTensors& tensors, const Layout& before, Device* device);

}  // namespace towline
