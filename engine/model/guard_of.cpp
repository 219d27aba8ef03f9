#include <ATen/autocast_mode.h>
#include <pthread.h>

#include <map>

#include <towline/engine/model/guard_of.hpp>

namespace towline {
namespace {

/// The guards of the models that name none, by where each one's first tensor lies.
class KeptGuards {
 public:
  using Key = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, int64_t>;

  static KeptGuards& get() {
    static KeptGuards& kept = *new KeptGuards;
    return kept;
  }

  static std::optional<Key> key_of(const ModelState& model) {
    const NamedTensors& tensors = model.parameters.empty() ? model.buffers : model.parameters;
    if (tensors.empty() || !tensors[0].second.has_storage()) return std::nullopt;
    const at::Tensor& first = tensors[0].second;
    return Key(first.storage().getWeakStorageImpl(), first.storage_offset());
  }

  /// Keeps `guard` if `replaces` is true or there is none yet. Returns the one that is kept.
  std::shared_ptr<ModelGuard> keep(const Key& key, std::shared_ptr<ModelGuard> guard,
                                   bool replaces) {
    // A guard takes a lock of its own as it dies, so none may die under this one.
    std::vector<std::shared_ptr<ModelGuard>> dropped{guard};
    const std::scoped_lock lock(mutex_);
    std::erase_if(guards_, [&](const auto& entry) {
      return entry.first.first.expired() && dropped.emplace_back(entry.second);
    });
    std::shared_ptr<ModelGuard>& kept = guards_[key];
    if (replaces || !kept) dropped.push_back(std::exchange(kept, std::move(guard)));
    return kept;
  }

 private:
  KeptGuards() {
    const auto unlock = [] { get().mutex_.unlock(); };
    ::pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  std::map<Key, std::shared_ptr<ModelGuard>> guards_;
};

}  // namespace

std::shared_ptr<ModelGuard> make_guard() {
  return std::make_shared<ModelGuard>(at::autocast::clear_cache);
}

std::shared_ptr<ModelGuard> guard_of(const ModelState& model) {
  if (model.guard) return model.guard;
  const auto key = KeptGuards::key_of(model);
  return key ? KeptGuards::get().keep(*key, make_guard(), false) : make_guard();
}

void keep_guard(const ModelState& model, const std::shared_ptr<ModelGuard>& guard) {
  if (model.guard) return;
  if (const auto key = KeptGuards::key_of(model)) KeptGuards::get().keep(*key, guard, true);
}

}  // namespace towline
