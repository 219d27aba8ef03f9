#pragma once

#include <atomic>

#include <towline/transport/io/loop.hpp>

namespace towline {

/// Makes a loop run one method soon. Requests that come before that run starts are merged into it.
/// `Requester`, `Rail` and `UcxLink` use it to wake their own threads for new work, and any
/// thread may call it.
class Wakeup {
 public:
  /// Asks `loop` to call `kMethod` on `owner`. This object must be a member of `owner`.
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
