#include <towline/transport/control/exposure.hpp>

namespace towline {

Exposure::Exposure(GrantId id, std::string name, TensorSet tensors, bool writable)
    : id_(id), name_(std::move(name)), writable_(writable), tensors_(std::move(tensors)) {}

std::shared_ptr<Exposure::Lent> Exposure::lend(SessionId session) {
  auto loan = std::make_unique<Lent>();
  {
    const std::scoped_lock lock(mutex_);
    if (!tensors_) return nullptr;
    *loan = {{tensors_->memory(), writable_}, tensors_->shared_layout(), {}};
    borrowers_.insert(session);
  }
  return {loan.release(), [self = shared_from_this(), session](Lent* returned) {
            // First, so that the memory is free again by the time that `revoke` returns.
            std::default_delete<Lent>()(returned);
            const std::scoped_lock lock(self->mutex_);
            self->borrowers_.erase(self->borrowers_.find(session));
            self->returned_.notify_all();
          }};
}

void Exposure::withdraw() {
  // Freeing tensors runs their owner's code, so it happens outside the lock.
  std::optional<TensorSet> tensors;
  const std::scoped_lock lock(mutex_);
  tensors.swap(tensors_);
}

bool Exposure::withdrawn() const {
  const std::scoped_lock lock(mutex_);
  return !tensors_;
}

std::set<SessionId> Exposure::borrowers() const {
  const std::scoped_lock lock(mutex_);
  return {borrowers_.begin(), borrowers_.end()};
}

bool Exposure::await_return(std::optional<Duration> timeout) {
  std::unique_lock lock(mutex_);
  const auto all_back = [&] { return borrowers_.empty(); };
  if (timeout) return returned_.wait_for(lock, *timeout, all_back);
  returned_.wait(lock, all_back);
  return true;
}

}  // namespace towline
