#include <thread>

#include <towline/common/error.hpp>
#include <towline/storage/cuda/adopted_buffers.hpp>

namespace towline::cuda {
namespace {

constexpr auto kSweepPeriod = std::chrono::seconds(1);

}  // namespace

std::shared_ptr<Allocation> AdoptedBuffers::adopt(Region region,
                                                  std::shared_ptr<const void> keeper) {
  const auto [id, start, size, is_plain] = context_.pointer_attributes(
      region.start,
      std::array{CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                 CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE});
  if (is_plain == 0 || !Region{start, size}.contains(region)) {
    return std::make_shared<Allocation>(device_, region, std::move(keeper));
  }
  const auto both =
      std::make_shared<std::pair<std::shared_ptr<const void>, std::shared_ptr<Allocation>>>(
          std::move(keeper), find_or_add(id, {start, size}));
  return {both, both->second.get()};
}

std::shared_ptr<Allocation> AdoptedBuffers::find_or_add(uint64_t id, Region buffer) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<Allocation>& known = by_id_[id];
  if (!known) known = std::make_shared<Allocation>(device_, buffer, nullptr);
  std::shared_ptr<Allocation> found = known;
  const bool due = Clock::now() - last_sweep_ > kSweepPeriod;
  lock.unlock();
  if (due) sweep();
  return found;
}

void AdoptedBuffers::sweep() {
  const std::scoped_lock lock(mutex_);
  last_sweep_ = Clock::now();
  std::erase_if(by_id_, [&](const auto& known) {
    return context_.pointer_attributes(known.second->region().start,
                                       std::array{CU_POINTER_ATTRIBUTE_BUFFER_ID})[0] !=
           known.first;
  });
  std::erase_if(watched_, [&](uint64_t id) { return !by_id_.contains(id); });
}

void AdoptedBuffers::watch(uint64_t address) {
  const uint64_t id =
      context_.pointer_attributes(address, std::array{CU_POINTER_ATTRIBUTE_BUFFER_ID})[0];
  const std::scoped_lock lock(mutex_);
  if (!by_id_.contains(id)) return;
  watched_.insert(id);
  if (has_thread_) return;
  // The thread may keep `this`, because the device that owns it lasts as long as the process.
  std::thread([this] { sweep_while_watching(); }).detach();
  has_thread_ = true;
}

void AdoptedBuffers::sweep_while_watching() {
  while (true) {
    std::this_thread::sleep_for(kSweepPeriod);
    // A failure is ignored, since the next sweep finds whatever this one has left.
    static_cast<void>(attempt([&] { sweep(); }));
    const std::scoped_lock lock(mutex_);
    has_thread_ = !watched_.empty();
    if (!has_thread_) return;
  }
}

}  // namespace towline::cuda
