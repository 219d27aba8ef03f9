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
                     Device* device, std::string absence)
    : device_(device), nbytes_(layout.nbytes()), absence_(std::move(absence)) {
  const std::vector<Placement> placements = place(layout, adjacent, [&](Region bytes) {
    return c10::Storage(
        storages_.emplace_back(c10::make_intrusive<MovableStorage>(bytes, device, absence_)));
  });
  rebind(tensors, layout, placements);
  for (const auto& [name, tensor] : tensors) {
    give_version_count(tensor);
    members_.push_back({name, tensor, tensor.storage().unsafeGetStorageImpl()});
  }
}

void Residency::attach(const Memory& memory, WriteDetection vigilance) {
  if (memory.spans().size() != 1 || memory.size() < nbytes_) {
    throw InvalidArgumentError("the tensors need one span of ", nbytes_, " bytes");
  }
  const std::shared_ptr<Stream> stream = device_ != nullptr ? device_->current_stream() : nullptr;
  for (const auto& storage : storages_) storage->move_to(memory.spans().front(), vigilance, stream);
  for (Member& member : members_) member.version = version_of(member.tensor);
  start_ = memory.spans().front().data;
  attached_ = true;
}

void Residency::evict() {
  for (const auto& storage : storages_) storage->withdraw(absence_);
  attached_ = false;
}

std::optional<std::string> Residency::take_edit() {
  if (!attached_) return std::nullopt;
  std::optional<std::string> edited;
  for (const auto& storage : storages_) {
    if (!storage->take_write()) continue;
    if (const std::string* name = name_in(*storage)) edited = *name;
  }
  for (Member& member : members_) {
    const uint32_t version = version_of(member.tensor);
    if (std::exchange(member.version, version) != version && !member.replaced() &&
        is_movable(member.tensor)) {
      edited = member.name;
      movable_storage_of(member.tensor)->forget_late_write();
    }
  }
  return edited;
}

std::optional<std::string> Residency::take_late_edit() {
  for (const auto& storage : storages_) {
    if (!storage->take_late_write()) continue;
    if (const std::string* name = name_in(*storage)) return *name;
  }
  return std::nullopt;
}

Residency::Edits Residency::edits_against(const Memory& origin) const {
  Edits edits;
  for (const auto& storage : storages_) {
    if (!storage->has_record() || !storage->differs_from_record(start_)) continue;
    if (storage->differs_from_record(origin.spans().front().data)) {
      edits.conflict = name_in(*storage);
    } else {
      edits.regions.push_back(storage->bytes());
    }
  }
  return edits;
}

const std::string* Residency::name_in(const MovableStorage& storage) const {
  const auto user = std::ranges::find(members_, &storage, &Member::storage);
  return user == members_.end() ? nullptr : &user->name;
}

const std::string* Residency::find_replaced() const {
  const auto found = std::ranges::find_if(members_, &Member::replaced);
  return found == members_.end() ? nullptr : &found->name;
}

const std::string* Residency::find_lent() const {
  for (const auto& storage : storages_) {
    if (!storage->is_lent()) continue;
    if (const std::string* name = name_in(*storage)) return name;
  }
  return nullptr;
}

bool Residency::moves(const at::Tensor& tensor) const {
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

uint64_t Residency::settle(const at::Tensor& tensor, const Memory& copy) {
  auto& storage = dynamic_cast<MovableStorage&>(*tensor.storage().unsafeGetStorageImpl());
  const Region bytes = storage.bytes();
  const Memory own(Allocation::create(bytes.size, Location::on(to_device(tensor.device()))));
  Plan plan;
  plan.add(Run{bytes.start, 0, bytes.size});
  copy_now(plan, copy, own);
  storage.settle_in(own.spans().front());
  return bytes.size;
}

NamedTensors Residency::tensors() const {
  NamedTensors kept;
  for (const Member& member : members_) {
    if (!member.replaced()) kept.emplace_back(member.name, member.tensor);
  }
  return kept;
}

}  // namespace towline
