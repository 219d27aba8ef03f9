#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <unordered_map>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/storages.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// Maps the start offset of each list of adjacent tensors to the list's end offset.
std::unordered_map<uint64_t, uint64_t> find_list_ends(const Layout& layout,
                                                      const Adjacent& adjacent) {
  std::unordered_map<uint64_t, uint64_t> ends;
  for (const std::vector<std::string>& names : adjacent) {
    std::optional<uint64_t> start;
    for (const std::string& name : names) {
      const Layout::Entry* entry = layout.find(name);
      if (entry == nullptr) throw NotFoundError("there is no tensor ", quote(name));
      if (entry->view.numel() == 0) continue;
      start = start.value_or(entry->view.offset);
      ends[*start] = entry->view.region().end();
    }
  }
  return ends;
}

/// Returns how far before an extent its storage must start, for its widest dtype to be aligned.
uint64_t lead_of(const Layout& layout, const Layout::Extent& extent) {
  const auto width = [&](size_t index) { return layout.entries()[index].view.dtype.size(); };
  const size_t widest = std::ranges::max(extent.entries, {}, width);
  const uint64_t distance = layout.entries()[widest].view.offset - extent.region.start;
  return align_up(distance, width(widest)) - distance;
}

at::Tensor make_tensor(const View& view, Placement placement) {
  const c10::InferenceMode ordinary(false);
  const bool on_gpu = placement.storage.device().is_cuda();
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(placement.storage),
      c10::DispatchKeySet(on_gpu ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(to_scalar_type(view.dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.shape, view.strides,
                                                      placement.storage_offset);
  return tensor;
}

// Gives the tensor another storage. `set_data` would do this, but it refuses to cross between
// `meta` and a real device.
void set_storage(const at::Tensor& tensor, const c10::Storage& storage, caffe2::TypeMeta dtype) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // The tensor's gradient accumulator is dropped, because it remembers the device and the dtype,
  // and lives as long as any old graph.
  if (auto* autograd = torch::autograd::impl::get_autograd_meta(tensor);
      autograd != nullptr && (impl.device() != storage.device() || impl.dtype() != dtype)) {
    autograd->grad_accumulator_.reset();
  }
  if (impl.device() != storage.device()) impl._change_backend_component_keys(storage.device());
  impl.set_storage_and_dtype(storage, dtype);
}

/// Gives tensors that share a storage one version count, as views of one tensor have. Autograd then
/// notices a change to any of them in a `cat` of them. `cat` itself handles the tensors that need a
/// gradient.
void share_version_counts(const NamedTensors& tensors) {
  std::unordered_map<const c10::StorageImpl*, c10::VariableVersion> counts;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.requires_grad() || tensor.is_inference() || tensor.storage().use_count() == 1)
      continue;
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const auto [known, is_first] =
        counts.try_emplace(tensor.storage().unsafeGetStorageImpl(), impl.version_counter());
    if (is_first) continue;
    known->second.set_version(std::max(known->second.current_version(), version_of(tensor)));
    impl.set_version_counter(known->second);
  }
}

/// Returns the gradient that `tensor` should have once it is rebound to be like `next`.
at::Tensor gradient_for(const at::Tensor& tensor, const at::Tensor& next) {
  const at::Tensor& gradient = tensor.is_leaf() ? tensor.grad() : at::Tensor();
  if (!gradient.defined() || tensor.sizes() != next.sizes() || tensor.dtype() != next.dtype()) {
    return {};
  }
  return gradient.to(next.device());
}

/// Returns a layout of the same tensors in which each extent stands by itself, and has the strides
/// that it had before packing.
Layout with_gaps(const Layout& packed, const Layout& before) {
  std::vector<Layout::Entry> entries = packed.entries();
  uint64_t end = 0;
  for (const Layout::Extent& extent : packed.extents()) {
    const uint64_t start = align_up(end, kAlignment) + lead_of(packed, extent);
    const auto was_compacted = [&](size_t index) {
      const View& view = entries[index].view;
      const Layout::Entry* old = before.find(entries[index].name);
      return old != nullptr && view.region() == extent.region && old->view.shape == view.shape &&
             !old->view.may_overlap_itself() && old->view.compacted().strides == view.strides;
    };
    const bool restores = std::ranges::all_of(extent.entries, was_compacted);
    for (const size_t index : extent.entries) {
      View& view = entries[index].view;
      if (restores) view.strides = before.find(entries[index].name)->view.strides;
      view.offset = start + (view.offset - extent.region.start);
      end = std::max(end, view.region().end());
    }
  }
  return Layout(std::move(entries));
}

}  // namespace

std::vector<Placement> place(const Layout& layout, const Adjacent& adjacent,
                             const std::function<c10::Storage(Region)>& make) {
  const auto list_ends = find_list_ends(layout, adjacent);
  std::vector<Placement> placements(layout.entries().size());
  c10::Storage storage;
  Region held;
  for (const Layout::Extent& extent : layout.extents()) {
    if (extent.region.start >= held.end()) {
      const auto list = list_ends.find(extent.region.start);
      held.start = extent.region.start - lead_of(layout, extent);
      held.size = (list != list_ends.end() ? list->second : extent.region.end()) - held.start;
      storage = make(held);
    }
    for (const size_t index : extent.entries) {
      const View& view = layout.entries()[index].view;
      placements[index] = {storage,
                           static_cast<int64_t>((view.offset - held.start) / view.dtype.size())};
    }
  }
  for (Placement& placement : placements) {
    if (!placement.storage) placement.storage = make({});
  }
  return placements;
}

std::vector<Placement> place(const TensorSet& tensors, const Adjacent& adjacent) {
  const std::span spans = tensors.memory().spans();
  if (spans.size() > 1) {
    throw InvalidArgumentError("the tensors are not in one allocation (pack them first)");
  }
  const Span whole = spans.empty() ? Span() : spans.front();
  for (const auto& [name, view] : tensors.layout().entries()) {
    if (view.numel() != 0 && (whole.region().start | view.offset) % view.dtype.size() != 0) {
      throw InvalidArgumentError("a tensor is not aligned for its dtype (pack the tensors first)");
    }
  }
  const Device* device = tensors.memory().sole_device();
  return place(tensors.layout(), adjacent, [&](Region bytes) {
    return c10::Storage(c10::Storage::use_byte_size_t{}, bytes.size,
                        bytes.size == 0
                            ? pointer_through(nullptr, nullptr, device)
                            : pointer_through(whole.owner, whole.data + bytes.start, device));
  });
}

NamedTensors make_tensors(const Layout& layout, const std::vector<Placement>& placements) {
  NamedTensors tensors;
  tensors.reserve(placements.size());
  for (const auto& [name, view] : layout.entries()) {
    tensors.emplace_back(name, make_tensor(view, placements[tensors.size()]));
  }
  share_version_counts(tensors);
  return tensors;
}

void rebind(const NamedTensors& tensors, const Layout& layout,
            const std::vector<Placement>& placements) {
  std::vector<std::pair<at::Tensor, at::Tensor>> values_and_gradients;
  for (const auto& [name, tensor] : tensors) {
    const Layout::Entry* entry = layout.find(name, values_and_gradients.size());
    if (entry == nullptr) throw NotFoundError("there is no place for the tensor ", quote(name));
    const at::Tensor next = make_tensor(entry->view, placements[entry - layout.entries().data()]);
    values_and_gradients.emplace_back(next, gradient_for(tensor, next));
  }
  for (size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index].second;
    const auto& [next, gradient] = values_and_gradients[index];
    if (tensor.is_leaf() && tensor.grad().defined()) tensor.mutable_grad() = gradient;
    if (tensor.requires_grad() && !next.is_floating_point() && !next.is_complex()) {
      tensor.set_requires_grad(false);
    }
    set_storage(tensor, next.storage(), next.dtype());
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    impl.set_sizes_and_strides(next.sizes(), next.strides(), next.storage_offset());
    impl._set_conj(false);
    impl._set_neg(false);
  }
  share_version_counts(tensors);
}

void copy_if_elsewhere(const NamedTensors& tensors, const TensorSet& set) {
  for (const auto& [name, tensor] : tensors) {
    const Layout::Entry* entry = set.layout().find(name);
    if (entry == nullptr) throw NotFoundError("there is no place for the tensor ", quote(name));
    if (entry->view.numel() == 0) continue;
    if (tensor.const_data_ptr() == set.memory().spans().front().data + entry->view.offset) continue;
    borrow(tensor).copy_to({std::make_shared<const Layout>(std::vector{*entry}), set.memory()});
  }
}

void rebind_view(const at::Tensor& view, const at::Tensor& base, int64_t offset, bool mirrors) {
  const at::Tensor& like = mirrors ? base : view;
  const bool is_new_kind = view.device() != base.device() || view.dtype() != like.dtype();
  const Dims shape = like.sizes().vec();
  const Dims strides = like.strides().vec();
  set_storage(view, base.storage(), like.dtype());
  c10::TensorImpl& impl = *view.unsafeGetTensorImpl();
  // A tensor from `detach` or `.data` refuses a change of layout by default, since its base would
  // not follow.
  impl.set_allow_tensor_metadata_change(true);
  impl.set_sizes_and_strides(shape, strides, offset);
  // Raising the version makes autograd rebuild the view's node, which remembers the device and the
  // dtype.
  if (is_new_kind && view.is_view() && !view.is_inference()) impl.bump_version();
}

void rebind_to_meta(const NamedTensors& tensors) {
  // The old storages are kept alive as keys, so that aliases find the same new storage.
  std::unordered_map<const c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> made;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.is_meta()) continue;
    auto& [old, fresh] = made[tensor.storage().unsafeGetStorageImpl()];
    if (!fresh) {
      old = tensor.storage();
      fresh = {c10::Storage::use_byte_size_t{}, old.nbytes(), c10::DataPtr(nullptr, c10::kMeta)};
    }
    set_storage(tensor, fresh, tensor.dtype());
  }
}

void unpack(const NamedTensors& tensors, const Layout& before, Device* device) {
  const TensorSet values = borrow(tensors);
  const Layout layout = with_gaps(values.layout(), before);
  const c10::DeviceGuard guard(to_torch(device));
  const std::vector<Placement> placements = place(layout, {}, [&](Region bytes) {
    try {
      return c10::Storage(c10::Storage::use_byte_size_t{}, bytes.size,
                          c10::GetAllocator(to_torch(device).type()), /*resizable=*/true);
    } catch (const c10::Error& error) {
      throw ResourceError(error.what_without_backtrace());
    }
  });
  values.copy_to(borrow(make_tensors(layout, placements)));
  rebind(tensors, layout, placements);
}

}  // namespace towline
