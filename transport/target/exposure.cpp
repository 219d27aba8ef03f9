#include <utility>

#include <towline/transport/target/exposure.hpp>

namespace towline {

Exposure::Exposure(GrantId id, std::string name, TensorSet tensors, bool writable,
                   std::optional<Event> ready)
    : id_(id),
      name_(std::move(name)),
      writable_(writable),
      ready_(std::move(ready)),
      contents_({std::move(tensors), Allocation::create(0)}) {}

std::optional<Exposure::Contents> Exposure::contents() const {
  const std::scoped_lock lock(mutex_);
  return contents_;
}

std::shared_ptr<const TargetLease> Exposure::lend(SessionId session,
                                                  std::shared_ptr<const Footprint> footprint,
                                                  std::any hold) {
  auto loan =
      std::make_unique<TargetLease>(Memory(), writable_, std::move(hold), std::move(footprint));
  {
    const std::scoped_lock lock(mutex_);
    if (!contents_) return nullptr;
    loan->memory = contents_->tensors.memory();
    borrowers_.insert(session);
  }
  return {loan.release(), [self = shared_from_this(), session](TargetLease* returned) {
            // First, so that the memory is free again by the time that `revoke` returns.
            std::default_delete<TargetLease>()(returned);
            const std::scoped_lock lock(self->mutex_);
            self->borrowers_.erase(self->borrowers_.find(session));
            self->returned_.notify_all();
          }};
}

std::optional<Exposure::Contents> Exposure::withdraw() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(contents_, std::nullopt);
}

std::optional<SessionId> Exposure::borrower_after(SessionId previous) const {
  const std::scoped_lock lock(mutex_);
  const auto next = borrowers_.upper_bound(previous);
  return next == borrowers_.end() ? std::nullopt : std::optional(*next);
}

bool Exposure::await_return(std::optional<Duration> timeout) {
  std::unique_lock lock(mutex_);
  const auto all_back = [&] { return borrowers_.empty(); };
  if (timeout) return returned_.wait_for(lock, *timeout, all_back);
  returned_.wait(lock, all_back);
  return true;
}

}  // namespace towline
