#include <utility>

#include <towline/common/wait.hpp>
#include <towline/engine/reload/gate.hpp>

namespace towline {

void Gate::enter() {
  const std::thread::id self = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  if (!passes_.contains(self)) {
    if (changer_ == self) throw InvalidArgumentError("the model cannot run inside its own reload");
    wait_interruptibly(changed_, lock, std::nullopt,
                       [&] { return changer_ == std::thread::id() || !refusal_.ok(); });
    refusal_.check();
  }
  ++passes_[self];
}

void Gate::leave(const Marks& work) {
  const std::scoped_lock lock(mutex_);
  const auto pass = passes_.find(std::this_thread::get_id());
  if (pass == passes_.end()) throw InvalidArgumentError("this thread does not hold the weights");
  for (const auto& mark : work) {
    auto& last = marks_[mark->order()];
    if (!last || last->serial() < mark->serial()) last = mark;
  }
  if (--pass->second > 0) return;
  passes_.erase(pass);
  changed_.notify_all();
}

void Gate::shut(Status refusal) {
  std::unique_lock lock(mutex_);
  if (passes_.contains(std::this_thread::get_id())) {
    throw InvalidArgumentError("this thread holds the weights, so it cannot reload them");
  }
  changer_ = std::this_thread::get_id();
  Status before = std::exchange(refusal_, std::move(refusal));
  try {
    wait_interruptibly(changed_, lock, std::nullopt, [&] { return passes_.empty(); });
    const auto marks = std::exchange(marks_, {});
    lock.unlock();
    for (const auto& [stream, mark] : marks) mark->wait();
  } catch (...) {
    if (lock) lock.unlock();
    open(std::move(before));
    throw;
  }
}

void Gate::open(Status verdict) {
  const std::scoped_lock lock(mutex_);
  changer_ = {};
  refusal_ = std::move(verdict);
  changed_.notify_all();
}

}  // namespace towline
