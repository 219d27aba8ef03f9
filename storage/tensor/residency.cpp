#include <algorithm>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/residency.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {

Residency::Residency(const NamedTensors& tensors, const Layout& layout, const Adjacent& adjacent,
                     Device* device, std::string evicted_error)
    : device_(device), nbytes_(layout.nbytes()), evicted_error_(std::move(evicted_error)) {
  const std::vector<Placement> placements = place(layout, adjacent, [&](Region bytes) {
    return c10::Storage(
        storages_.emplace_back(c10::make_intrusive<MovableStorage>(bytes, device, evicted_error_)));
  });
  rebind(tensors, layout, placements);
  for (const auto& [name, tensor] : tensors) {
    give_version_count(tensor);
    tracked_.push_back({name, tensor, tensor.storage().unsafeGetStorageImpl()});
  }
}

void Residency::attach(const Memory& memory, WriteDetection detection) {
  if (memory.spans().size() != 1 || memory.size() < nbytes_) {
    throw InvalidArgumentError("the tensors need one span of ", nbytes_, " bytes");
  }
  const std::shared_ptr<Stream> stream = device_ != nullptr ? device_->current_stream() : nullptr;
  for (const auto& storage : storages_) storage->move_to(memory.spans().front(), detection, stream);
  for (TrackedTensor& tracked : tracked_) tracked.version = version_of(tracked.tensor);
  start_ = memory.spans().front().data;
}

void Residency::evict() {
  for (const auto& storage : storages_) storage->evict(evicted_error_);
  start_ = nullptr;
}

std::optional<std::string> Residency::take_edit() {
  if (start_ == nullptr) return std::nullopt;
  std::optional<std::string> edited;
  for (const auto& storage : storages_) {
    if (!storage->take_write()) continue;
    if (const std::string* name = name_in(*storage)) edited = *name;
  }
  for (TrackedTensor& tracked : tracked_) {
    const uint32_t version = version_of(tracked.tensor);
    if (std::exchange(tracked.version, version) != version && !tracked.replaced() &&
        is_movable(tracked.tensor)) {
      edited = tracked.name;
      movable_storage_of(tracked.tensor)->forget_late_write();
    }
  }
  return edited;
}

Residency::EditedRegions Residency::edits_against(const Memory& host_copy) const {
  EditedRegions edits;
  for (const auto& storage : storages_) {
    if (!storage->has_baseline() || !storage->differs_from_baseline(start_)) continue;
    if (storage->differs_from_baseline(host_copy.spans().front().data)) {
      edits.conflict = name_in(*storage);
    } else {
      edits.regions.push_back(storage->bytes());
    }
  }
  return edits;
}

const std::string* Residency::name_in(const MovableStorage& storage) const {
  const auto user = std::ranges::find(tracked_, &storage, &TrackedTensor::storage);
  return user == tracked_.end() ? nullptr : &user->name;
}

const std::string* Residency::find_replaced() const {
  const auto found = std::ranges::find_if(tracked_, &TrackedTensor::replaced);
  return found == tracked_.end() ? nullptr : &found->name;
}

const std::string* Residency::find_name_where(bool (MovableStorage::*test)()) const {
  for (const auto& storage : storages_) {
    if (!(*storage.*test)()) continue;
    if (const std::string* name = name_in(*storage)) return name;
  }
  return nullptr;
}

bool Residency::manages(const at::Tensor& tensor) const {
  return is_movable(tensor) && std::ranges::any_of(storages_, [&](const auto& storage) {
           return storage.get() == tensor.storage().unsafeGetStorageImpl();
         });
}

NamedTensors Residency::views_in(const Memory& copy, const NamedTensors& tensors) {
  std::vector<Layout::Entry> entries;
  for (const auto& [name, tensor] : tensors) {
    const auto& storage = dynamic_cast<MovableStorage&>(*tensor.storage().unsafeGetStorageImpl());
    const uint64_t offset = storage.bytes().start + tensor.storage_offset() * tensor.itemsize();
    entries.push_back(
        {name,
         {to_dtype(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec(), offset}});
  }
  const TensorSet views(std::make_shared<const Layout>(std::move(entries)), copy);
  return make_tensors(views.layout(), place(views));
}

uint64_t Residency::make_resident(const at::Tensor& tensor, const Memory& copy) {
  auto& storage = dynamic_cast<MovableStorage&>(*tensor.storage().unsafeGetStorageImpl());
  const Region bytes = storage.bytes();
  const Memory own(Allocation::create(bytes.size, Location::on(to_device(tensor.device()))));
  Plan plan;
  plan.add(Run{bytes.start, 0, bytes.size});
  copy_now(plan, copy, own);
  storage.make_permanent(own.spans().front());
  return bytes.size;
}

NamedTensors Residency::tensors() const {
  NamedTensors kept;
  for (const TrackedTensor& tracked : tracked_) {
    if (!tracked.replaced()) kept.emplace_back(tracked.name, tracked.tensor);
  }
  return kept;
}

}  // namespace towline
