#pragma once

#include <memory>
#include <mutex>

#include <towline/storage/layout/planner.hpp>

namespace towline {

/// The last plan between one layout and another, for layouts with so many tensors that matching
/// their names takes time. Any thread may use it.
class RecentPlan {
 public:
  /// What `make` would return. That must depend only on `other` and `wanted`.
  template <class Make>
  Plan get(const std::shared_ptr<const Layout>& other, Wanted wanted, Make make) {
    const size_t tensors = other->entries().size();
    if (tensors < kFewestTensors) return make();
    if (const std::scoped_lock lock(mutex_); other_.lock() == other && wanted_ == wanted) {
      return plan_;
    }
    Plan plan = make();
    // One that is larger than the layouts costs too much to keep.
    if (plan.runs().size() > tensors) return plan;
    const std::scoped_lock lock(mutex_);
    plan_ = plan;
    other_ = other;
    wanted_ = wanted;
    return plan;
  }

 private:
  static constexpr size_t kFewestTensors = 64;

  std::mutex mutex_;
  std::weak_ptr<const Layout> other_;
  Wanted wanted_ = Wanted::kDestination;
  Plan plan_;
};

}  // namespace towline
