#include <utility>

#include <towline/transport/target/exposed_grant.hpp>

namespace towline {

ExposedGrant::ExposedGrant(GrantId id, std::string name, TensorSet tensors, bool writable,
                           std::optional<Event> ready)
    : id_(id),
      name_(std::move(name)),
      writable_(writable),
      ready_(std::move(ready)),
      contents_({std::move(tensors), Allocation::create(0)}) {}

std::optional<ExposedGrant::Contents> ExposedGrant::contents() const {
  const std::scoped_lock lock(mutex_);
  return contents_;
}

std::shared_ptr<const TargetLease> ExposedGrant::add_lease(
    SessionId session, std::shared_ptr<const Footprint> footprint, std::any hold) {
  auto lease =
      std::make_unique<TargetLease>(Memory(), writable_, std::move(hold), std::move(footprint));
  {
    const std::scoped_lock lock(mutex_);
    if (!contents_) return nullptr;
    lease->memory = contents_->tensors.memory();
    holders_.insert(session);
  }
  return {lease.release(), [self = shared_from_this(), session](TargetLease* released) {
            // The lease is destroyed first, so that the memory is free by the time that `revoke`
            // returns.
            std::default_delete<TargetLease>()(released);
            const std::scoped_lock lock(self->mutex_);
            self->holders_.erase(self->holders_.find(session));
            self->released_.notify_all();
          }};
}

std::optional<ExposedGrant::Contents> ExposedGrant::withdraw() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(contents_, std::nullopt);
}

std::optional<SessionId> ExposedGrant::holder_after(SessionId previous) const {
  const std::scoped_lock lock(mutex_);
  const auto next = holders_.upper_bound(previous);
  return next == holders_.end() ? std::nullopt : std::optional(*next);
}

bool ExposedGrant::await_release(Duration timeout) {
  std::unique_lock lock(mutex_);
  return released_.wait_for(lock, timeout, [&] { return holders_.empty(); });
}

}  // namespace towline
