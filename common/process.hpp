#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

// This header makes objects safe across `fork`. Objects that own threads, registrations or pinned
// memory use it, from any thread.

namespace towline {

/// Remembers the process that made it. A forked child has its parent's objects and descriptors but
/// not its threads, so it must neither wait for those objects nor tear them down.
class ProcessMark {
 public:
  bool inherited() const { return depth_ != fork_depth(); }

 private:
  /// Counts the forks that led to this process. Reading it is cheaper than calling `getpid`.
  static unsigned fork_depth() {
    static std::atomic<unsigned> depth = 0;
    [[maybe_unused]] static const int kHooked = ::pthread_atfork(nullptr, nullptr, [] { ++depth; });
    return depth;
  }

  unsigned depth_ = fork_depth();
};

/// Works like `make_shared`, except that a forked child never destroys the object.
template <class T, class... Arguments>
std::shared_ptr<T> make_process_bound(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [maker = ProcessMark()](T* object) {
            if (!maker.inherited()) std::default_delete<T>()(object);
          }};
}

}  // namespace towline
