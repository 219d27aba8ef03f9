#include <sys/mman.h>
#include <unistd.h>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/allocation.hpp>

namespace towline {

std::shared_ptr<Allocation> Allocation::create(uint64_t size) {
  if (size == 0) return std::make_shared<Allocation>(nullptr, 0, nullptr);
  constexpr uint64_t kHugePage = 2 * kMiB;
  const bool huge = size >= kHugePage;
  // The slack lets the data start on a huge page. It is never touched, so it costs no memory.
  const uint64_t mapped = huge ? std::max(size, size + kHugePage) : size;
  void* base = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) {
    const int reason = errno;
    throw ResourceError("cannot allocate ", format_bytes(size), ": ", errno_text(reason));
  }
  std::shared_ptr<void> mapping(base, [mapped](void* start) { ::munmap(start, mapped); });
  auto* data = static_cast<std::byte*>(base);
  if (huge) {
    const auto address = reinterpret_cast<uintptr_t>(base);
    data += align_up(address, kHugePage) - address;
    ::madvise(data, size, MADV_HUGEPAGE);
  }
  return std::make_shared<Allocation>(data, size, std::move(mapping));
}

Allocation::Allocation(void* data, uint64_t size, std::shared_ptr<const void> keeper)
    : data_(static_cast<std::byte*>(data)), size_(size), keeper_(std::move(keeper)) {}

Allocation::~Allocation() {
  for (const auto& weak : dependents_) {
    if (const auto dependent = weak.lock()) dependent->owner_died();
  }
}

void Allocation::add_dependent(std::weak_ptr<Dependent> dependent) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(dependents_, [](const auto& weak) { return weak.expired(); });
  dependents_.push_back(std::move(dependent));
}

uint64_t page_size() { return ::sysconf(_SC_PAGESIZE); }

}  // namespace towline
