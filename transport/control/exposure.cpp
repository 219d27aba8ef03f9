#include <utility>

#include <towline/transport/control/exposure.hpp>

namespace towline {

Exposure::Exposure(GrantId id, std::string name, TensorSet tensors, bool writable,
                   std::optional<Event> ready)
    : id_(id),
      name_(std::move(name)),
      writable_(writable),
      ready_(std::move(ready)),
      tensors_(std::move(tensors)) {}

std::optional<TensorSet> Exposure::tensors() const {
  const std::scoped_lock lock(mutex_);
  return tensors_;
}

std::shared_ptr<const Loan> Exposure::lend(SessionId session, std::any hold) {
  auto loan = std::make_unique<Loan>(Memory(), writable_, std::move(hold));
  {
    const std::scoped_lock lock(mutex_);
    if (!tensors_) return nullptr;
    loan->memory = tensors_->memory();
    borrowers_.insert(session);
  }
  return {loan.release(), [self = shared_from_this(), session](Loan* returned) {
            // First, so that the memory is free again by the time that `revoke` returns.
            std::default_delete<Loan>()(returned);
            const std::scoped_lock lock(self->mutex_);
            self->borrowers_.erase(self->borrowers_.find(session));
            self->returned_.notify_all();
          }};
}

std::optional<TensorSet> Exposure::withdraw() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(tensors_, std::nullopt);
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
