#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>

#include <towline/storage/layout/planner.hpp>

namespace towline {

/// Remembers recent plans, so that a transfer that repeats does not match tensor names again.
///
/// Each `Lease` has one, on which `TransferSpec` calls `copy`. Each `PoolClient` has one, on which
/// `PinnedWeights` calls `reshard`. Any thread may use it, and planning holds no lock.
class PlanCache {
 public:
  /// Below this many tensors, planning takes less time than the cache would save.
  static constexpr size_t kFewestTensors = 64;
  /// The most tensors and runs that `reshard` keeps. When a new plan would exceed this limit, all
  /// earlier plans are dropped.
  static constexpr uint64_t kMaxWeight = 1'000'000;

  /// Returns what `plan_copy` would. `local` is the side that `wanted` names, and `remote` must be
  /// the same in every call.
  ///
  /// An agent holds many leases, so this keeps only the last plan, and no layout. A copy of few
  /// tensors, or of chosen rows, bypasses the cache and its lock.
  Plan copy(const Layout& remote, const std::shared_ptr<const Layout>& local, TensorsOf wanted,
            const RowSelection& rows);

  /// Returns what `plan_reshard` would. It keeps a plan for each layer of a model.
  ///
  /// `source` is recognised by identity, since the versions of a name share one `Layout`.
  /// `destination` and `recipes` are compared by value, since callers build them anew.
  std::shared_ptr<const Plan> reshard(const std::shared_ptr<const Layout>& source,
                                      const std::shared_ptr<const Layout>& destination,
                                      const Recipes& recipes);

 private:
  struct CachedPlan;
  /// A slot holds one plan, and a new plan for the slot replaces the old one.
  using SlotKey = std::array<size_t, 3>;

  /// Returns the slot's plan if that was made for this very `layout` object, and otherwise null.
  std::shared_ptr<const CachedPlan> find(const SlotKey& slot,
                                         const std::shared_ptr<const Layout>& layout);
  std::shared_ptr<const CachedPlan> insert(const SlotKey& slot, CachedPlan plan);

  std::mutex mutex_;
  std::map<SlotKey, std::shared_ptr<const CachedPlan>> slots_;
  uint64_t weight_ = 0;
};

}  // namespace towline
