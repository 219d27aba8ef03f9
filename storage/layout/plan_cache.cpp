#include <towline/storage/layout/plan_cache.hpp>

namespace towline {

/// A plan, and what it was made from.
struct PlanCache::CachedPlan {
  Plan plan;
  /// The layout that is recognised by identity. The cache does not keep it alive.
  std::weak_ptr<const Layout> layout;
  TensorsOf wanted;
  // Only `reshard` sets the fields below.
  uint64_t weight = 0;
  std::shared_ptr<const Layout> destination = {};
  std::vector<Recipes::Entry> recipes = {};
};

Plan PlanCache::copy(const Layout& remote, const std::shared_ptr<const Layout>& local,
                     TensorsOf wanted, const RowSelection& rows) {
  const size_t tensors = local->entries().size();
  const bool cacheable = tensors >= kFewestTensors && !rows.source && !rows.destination;
  if (const auto cached = cacheable ? find({}, local) : nullptr;
      cached && cached->wanted == wanted) {
    return cached->plan;
  }
  Plan plan = wanted == TensorsOf::kDestination ? plan_copy(remote, *local, wanted, rows)
                                                : plan_copy(*local, remote, wanted, rows);
  // A plan that is larger than the layouts costs too much to keep.
  if (cacheable && plan.runs().size() <= tensors) insert({}, {plan, local, wanted});
  return plan;
}

std::shared_ptr<const Plan> PlanCache::reshard(const std::shared_ptr<const Layout>& source,
                                               const std::shared_ptr<const Layout>& destination,
                                               const Recipes& recipes) {
  const auto& tensors = destination->entries();
  // The first name and the two counts are enough to keep a model's layers apart.
  const SlotKey slot{tensors.empty() ? 0 : std::hash<std::string>()(tensors[0].name),
                     tensors.size(), source->entries().size()};
  std::shared_ptr<const CachedPlan> cached = find(slot, source);
  if (!cached || !cached->destination || cached->recipes != recipes.entries() ||
      (cached->destination != destination && cached->destination->entries() != tensors)) {
    Plan plan = plan_reshard(*source, *destination, recipes);
    const uint64_t weight = tensors.size() + plan.runs().size() + 1;
    cached = insert(slot, {std::move(plan), source, TensorsOf::kDestination, weight, destination,
                           recipes.entries()});
  }
  return {cached, &cached->plan};
}

auto PlanCache::find(const SlotKey& slot, const std::shared_ptr<const Layout>& layout)
    -> std::shared_ptr<const CachedPlan> {
  const std::scoped_lock lock(mutex_);
  const auto found = slots_.find(slot);
  return found != slots_.end() && found->second->layout.lock() == layout ? found->second : nullptr;
}

auto PlanCache::insert(const SlotKey& slot, CachedPlan plan) -> std::shared_ptr<const CachedPlan> {
  auto cached = std::make_shared<const CachedPlan>(std::move(plan));
  const std::scoped_lock lock(mutex_);
  if (const auto old = slots_.extract(slot)) weight_ -= old.mapped()->weight;
  if (weight_ + cached->weight > kMaxWeight) {
    slots_.clear();
    weight_ = 0;
  }
  if (cached->weight <= kMaxWeight) {
    slots_.emplace(slot, cached);
    weight_ += cached->weight;
  }
  return cached;
}

}  // namespace towline
