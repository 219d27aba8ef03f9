#include <ATen/autocast_mode.h>
#include <pthread.h>

#include <map>

#include <towline/engine/model/guard_of.hpp>

namespace towline {
namespace {

/// The guards of the models that name none, by the storage and offset of each one's first tensor.
struct GuardRegistry {
  using Key = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, int64_t>;

  static GuardRegistry& get() {
    static GuardRegistry& registry = *new GuardRegistry;
    return registry;
  }

  GuardRegistry() {
    const auto unlock = [] { get().mutex.unlock(); };
    ::pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
  }

  std::mutex mutex;
  std::map<Key, std::shared_ptr<ModelGuard>> guards;
};

/// Registers `guard` for the model if it has none yet or `replaces` is true, and returns the guard
/// that the model then has. A model with no storage cannot be registered, and gets `guard`.
std::shared_ptr<ModelGuard> register_guard(const ModelState& model,
                                           std::shared_ptr<ModelGuard> guard, bool replaces) {
  const NamedTensors& tensors = model.parameters.empty() ? model.buffers : model.parameters;
  if (tensors.empty() || !tensors[0].second.has_storage()) return guard;
  const at::Tensor& first = tensors[0].second;
  const GuardRegistry::Key key(first.storage().getWeakStorageImpl(), first.storage_offset());
  // A guard's destructor takes another lock, so no guard may be destroyed under this one.
  std::vector<std::shared_ptr<ModelGuard>> dropped{guard};
  auto& [mutex, guards] = GuardRegistry::get();
  const std::scoped_lock lock(mutex);
  std::erase_if(guards, [&](const auto& entry) {
    return entry.first.first.expired() && dropped.emplace_back(entry.second);
  });
  std::shared_ptr<ModelGuard>& kept = guards[key];
  if (replaces || !kept) dropped.push_back(std::exchange(kept, std::move(guard)));
  return kept;
}

}  // namespace

std::shared_ptr<ModelGuard> make_guard() {
  return std::make_shared<ModelGuard>(at::autocast::clear_cache);
}

std::shared_ptr<ModelGuard> guard_of(const ModelState& model) {
  return model.guard ? model.guard : register_guard(model, make_guard(), false);
}

void keep_guard(const ModelState& model, const std::shared_ptr<ModelGuard>& guard) {
  if (!model.guard) register_guard(model, guard, true);
}

}  // namespace towline
