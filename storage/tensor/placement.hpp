#pragma once

#include <functional>

#include <towline/storage/layout/adjacent.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/tensor/tensors.hpp>

// Puts PyTorch's tensors where a layout says. Those that exist stay the same objects, so modules,
// optimisers and ties are undisturbed. No other thread may be using them.

namespace towline {

/// Where one entry of a layout starts, as PyTorch holds it.
struct Placement {
  c10::Storage storage;
  int64_t storage_offset = 0;
};

/// A placement for each entry. Each extent, or list of `adjacent` ones, gets a storage from `make`
/// for those bytes of the layout. So aliases share one, and saving a tensor writes no other.
std::vector<Placement> place(const Layout& layout, const Adjacent& adjacent,
                             const std::function<c10::Storage(Region)>& make);

/// The same over tensors that lie in one allocation, which the storages keep alive.
std::vector<Placement> place(const TensorSet& tensors, const Adjacent& adjacent = {});

/// New tensors. They are ordinary ones even under inference mode, which they usually outlive.
NamedTensors make_tensors(const Layout& layout, const std::vector<Placement>& placements);

/// Gives each tensor the dtype, shape, strides and place of its namesake. All or nothing.
/// A gradient follows its tensor to another device, and is dropped if it no longer fits.
void rebind(const NamedTensors& tensors, const Layout& layout,
            const std::vector<Placement>& placements);

/// Copies each tensor to its namesake in `set`, which is one span, unless it lies there already.
void copy_if_elsewhere(const NamedTensors& tensors, const TensorSet& set);

/// Makes `view` a view of the storage that `base` has now, which starts `offset` of its own
/// elements into that. Its shape and strides stay, unless it `mirrors` those of `base`.
void rebind_view(const at::Tensor& view, const at::Tensor& base, int64_t offset, bool mirrors);

/// Moves tensors to the `meta` device, without reading them.
void rebind_to_meta(const NamedTensors& tensors);

/// Copies each tensor, or group of aliases, to an ordinary storage of its own on `device`, and
/// rebinds it. One that packing compacted gets back the strides that it had in `before`.
void unpack(const NamedTensors& tensors, const Layout& before, Device* device);

}  // namespace towline
