#include <towline/storage/cuda/buffers.hpp>

namespace towline::cuda {

std::shared_ptr<Allocation> Buffers::adopt(Region region, std::shared_ptr<const void> keeper) {
  const auto [id, start, size, is_plain] = context_.ask_about(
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

std::shared_ptr<Allocation> Buffers::find_or_add(uint64_t id, Region buffer) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = by_id_.find(id); found != by_id_.end()) return found->second;
  std::erase_if(by_id_, [&](const auto& known) {
    return context_.ask_about(known.second->region().start,
                              std::array{CU_POINTER_ATTRIBUTE_BUFFER_ID})[0] != known.first;
  });
  return by_id_[id] = std::make_shared<Allocation>(device_, buffer, nullptr);
}

}  // namespace towline::cuda
