#include <array>
#include <mutex>

#include <towline/common/recycler.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/io/reserve.hpp>

namespace towline {
namespace {

class ReserveResource final : public std::pmr::memory_resource {
  void* do_allocate(size_t size, size_t alignment) override {
    try {
      return recycler_->allocate(size, alignment);
    } catch (const std::bad_alloc&) {
      const std::scoped_lock lock(mutex_);
      return pool_.allocate(size, alignment);
    }
  }

  void do_deallocate(void* block, size_t size, size_t alignment) override {
    const auto start = reinterpret_cast<uintptr_t>(bytes_.data());
    if (reinterpret_cast<uintptr_t>(block) - start >= bytes_.size()) {
      recycler_->deallocate(block, size, alignment);
      return;
    }
    const std::scoped_lock lock(mutex_);
    pool_.deallocate(block, size, alignment);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::pmr::memory_resource* recycler_ = recycler();
  /// The bytes are left uninitialised, so that their pages cost nothing until they are needed.
  std::array<std::byte, kMiB> bytes_;
  std::mutex mutex_;
  std::pmr::monotonic_buffer_resource unused_{bytes_.data(), bytes_.size(),
                                              std::pmr::null_memory_resource()};
  std::pmr::unsynchronized_pool_resource pool_{
      {.max_blocks_per_chunk = 16, .largest_required_pool_block = 64 * kKiB}, &unused_};
};

}  // namespace

std::pmr::memory_resource* reserve() {
  // The reserve is never destroyed, because transfers may end while the process exits.
  static auto* const kReserve = new ReserveResource;
  return kReserve;
}

}  // namespace towline
