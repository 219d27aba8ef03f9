#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

namespace towline {

/// Remembers the process that made it. A forked child has its parent's objects and descriptors but
/// not its threads, so it must neither wait for those objects nor tear them down.
class ProcessMark {
 public:
  bool inherited() const { return depth_ != fork_depth(); }

 private:
  /// Cheaper to ask than `getpid`.
  static unsigned fork_depth() {
    static std::atomic<unsigned> depth = 0;
    [[maybe_unused]] static const int kHooked = ::pthread_atfork(nullptr, nullptr, [] { ++depth; });
    return depth;
  }

  unsigned depth_ = fork_depth();
};

/// As `make_shared`, but a forked child never destroys the object.
template <class T, class... Arguments>
std::shared_ptr<T> make_process_bound(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [maker = ProcessMark()](T* object) {
            if (!maker.inherited()) std::default_delete<T>()(object);
          }};
}

}  // namespace towline
