#include <algorithm>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/residency.hpp>

namespace towline {

Residency::Residency(const NamedTensors& tensors, const Layout& layout, const Adjacent& adjacent,
                     const Device* device, std::string absence)
    : nbytes_(layout.nbytes()), absence_(std::move(absence)) {
  const std::vector<Placement> placements = place(layout, adjacent, [&](Region bytes) {
    return c10::Storage(
        storages_.emplace_back(c10::make_intrusive<MovableStorage>(bytes, device, absence_)));
  });
  rebind(tensors, layout, placements);
  for (const auto& [name, tensor] : tensors) {
    members_.push_back({name, tensor, tensor.storage().unsafeGetStorageImpl()});
  }
}

void Residency::attach(const Memory& memory, Vigilance vigilance) {
  if (memory.spans().size() != 1 || memory.size() < nbytes_) {
    throw InvalidArgumentError("the tensors need one span of ", nbytes_, " bytes");
  }
  for (const auto& storage : storages_) storage->move_to(memory.spans().front(), vigilance);
  for (Member& member : members_) member.version = version_of(member.tensor);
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
    const auto user = std::ranges::find(members_, storage.get(), &Member::storage);
    if (user != members_.end()) edited = user->name;
  }
  for (Member& member : members_) {
    const uint32_t version = version_of(member.tensor);
    if (std::exchange(member.version, version) != version && !member.replaced()) {
      edited = member.name;
    }
  }
  return edited;
}

NamedTensors Residency::tensors() const {
  NamedTensors kept;
  for (const Member& member : members_) {
    if (!member.replaced()) kept.emplace_back(member.name, member.tensor);
  }
  return kept;
}

}  // namespace towline
