#include <towline/transport/backend/stray_writes.hpp>

namespace towline {

struct StrayWrites::Group {
  Group() = default;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() {
    static_cast<void>(attempt([&] { landed.set(); }));
  }

  const Event landed;
};

std::shared_ptr<const void> StrayWrites::add() {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const Group> group = group_.lock();
  if (group) return group;
  group_ = group = std::make_shared<const Group>();
  landed_ = group->landed;
  return group;
}

std::optional<Event> StrayWrites::all_landed() {
  const std::scoped_lock lock(mutex_);
  return group_.expired() ? std::nullopt : landed_;
}

}  // namespace towline
