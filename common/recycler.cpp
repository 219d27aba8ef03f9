#include <pthread.h>

#include <mutex>

#include <towline/common/recycler.hpp>
#include <towline/common/units.hpp>

namespace towline {
namespace {

/// A pool behind one mutex. `std::pmr::synchronized_pool_resource` keeps blocks for each thread,
/// which is a poor fit when one thread allocates a block and another frees it.
class LockedPool final : public std::pmr::memory_resource {
 public:
  /// The pool is never destroyed, because transfers may end while the process exits.
  static LockedPool& get() {
    static auto* const kPool = new LockedPool;
    return *kPool;
  }

 private:
  LockedPool() {
    const auto unlock = [] { get().mutex_.unlock(); };
    ::pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  void* do_allocate(size_t size, size_t alignment) override {
    const std::scoped_lock lock(mutex_);
    return pool_.allocate(size, alignment);
  }

  void do_deallocate(void* block, size_t size, size_t alignment) override {
    const std::scoped_lock lock(mutex_);
    pool_.deallocate(block, size, alignment);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::mutex mutex_;
  std::pmr::unsynchronized_pool_resource pool_{
      {.max_blocks_per_chunk = 0, .largest_required_pool_block = 64 * kKiB},
      std::pmr::new_delete_resource()};
};

}  // namespace

std::pmr::memory_resource* recycler() {
  // Reuse would hide stale pointers from a sanitizer, and the lock would hide races.
  return TOWLINE_SANITIZED ? std::pmr::new_delete_resource() : &LockedPool::get();
}

}  // namespace towline
