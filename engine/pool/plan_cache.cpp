#include <towline/engine/pool/plan_cache.hpp>

namespace towline::pooling {

std::shared_ptr<const Plan> PlanCache::get(const std::shared_ptr<const Layout>& source,
                                           const std::shared_ptr<const Layout>& wanted,
                                           const Recipes& recipes) {
  const auto& tensors = wanted->entries();
  const std::tuple key(tensors.empty() ? "" : tensors[0].name, tensors.size(),
                       source->entries().size());
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(key);
  std::shared_ptr<const Entry> entry = found == entries_.end() ? nullptr : found->second;
  lock.unlock();
  if (entry && entry->source == source &&
      (entry->wanted == wanted || entry->wanted->entries() == tensors) &&
      entry->recipes == recipes) {
    return {entry, &entry->plan};
  }

  entry = std::make_shared<const Entry>(
      Entry{source, wanted, recipes, plan_reshard(*source, *wanted, recipes)});
  lock.lock();
  if (const auto old = entries_.extract(key)) weight_ -= old.mapped()->weight();
  if (weight_ + entry->weight() > kMaxWeight) {
    entries_.clear();
    weight_ = 0;
  }
  if (entry->weight() <= kMaxWeight) {
    entries_.emplace(key, entry);
    weight_ += entry->weight();
  }
  return {entry, &entry->plan};
}

}  // namespace towline::pooling
