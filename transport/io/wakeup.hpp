#pragma once

#include <atomic>

#include <towline/transport/io/loop.hpp>

namespace towline {

/// Has a loop run one method soon: once, however often it is asked for before that run starts.
/// Any thread may use it.
class Wakeup {
 public:
  /// `owner` holds this.
  template <auto kMethod, class Owner>
  void request(Loop& loop, Owner& owner) {
    if (pending_.exchange(true)) return;
    loop.post([this, kept = owner.shared_from_this()] {
      pending_ = false;
      (*kept.*kMethod)();
    });
  }

 private:
  std::atomic<bool> pending_ = false;
};

}  // namespace towline
