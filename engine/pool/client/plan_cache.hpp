#pragma once

#include <map>
#include <mutex>

#include <towline/storage/layout/planner.hpp>

namespace towline::pooling {

/// Plans that were made lately. Successive versions of a name share one Layout object, and so their
/// plans. Any thread may use it.
class PlanCache {
 public:
  /// What `plan_reshard` would give.
  std::shared_ptr<const Plan> get(const std::shared_ptr<const Layout>& source,
                                  const std::shared_ptr<const Layout>& wanted,
                                  const Recipes& recipes);

 private:
  struct Entry {
    std::shared_ptr<const Layout> source;
    std::shared_ptr<const Layout> wanted;
    /// Encoded, which is quicker to keep and to compare.
    std::string recipes;
    Plan plan;

    uint64_t weight() const { return wanted->entries().size() + plan.runs().size() + 1; }
  };

  /// In tensors and runs. Past it, all are forgotten.
  static constexpr uint64_t kMaxWeight = 1'000'000;

  std::mutex mutex_;
  /// By the first wanted tensor's name and the counts: enough to keep a model's layers apart.
  std::map<std::tuple<std::string, size_t, size_t>, std::shared_ptr<const Entry>> entries_;
  uint64_t weight_ = 0;
};

}  // namespace towline::pooling
