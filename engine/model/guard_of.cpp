#include <ATen/autocast_mode.h>

#include <map>

#include <towline/engine/model/guard_of.hpp>

namespace towline {
namespace {

/// Returns the guard that is kept for the model, after keeping `guard` if it is not null.
std::shared_ptr<ModelGuard> exchange_guard(const ModelState& model,
                                           std::shared_ptr<ModelGuard> guard) {
  using Key = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, int64_t>;
  static std::mutex mutex;
  static auto& guards = *new std::map<Key, std::shared_ptr<ModelGuard>>;

  const NamedTensors& tensors = model.parameters.empty() ? model.buffers : model.parameters;
  if (tensors.empty() || !tensors[0].second.has_storage()) return make_guard();
  const at::Tensor& first = tensors[0].second;
  const Key key(first.storage().getWeakStorageImpl(), first.storage_offset());
  const std::scoped_lock lock(mutex);
  std::erase_if(guards, [](const auto& entry) { return entry.first.first.expired(); });
  std::shared_ptr<ModelGuard>& kept = guards[key];
  if (guard || !kept) kept = guard ? std::move(guard) : make_guard();
  return kept;
}

}  // namespace

std::shared_ptr<ModelGuard> make_guard() {
  return std::make_shared<ModelGuard>(at::autocast::clear_cache);
}

std::shared_ptr<ModelGuard> guard_of(const ModelState& model) {
  return model.guard ? model.guard : exchange_guard(model, nullptr);
}

void keep_guard(const ModelState& model, const std::shared_ptr<ModelGuard>& guard) {
  if (!model.guard) exchange_guard(model, guard);
}

}  // namespace towline
