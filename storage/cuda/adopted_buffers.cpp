#include <algorithm>
#include <thread>

#include <towline/common/error.hpp>
#include <towline/storage/cuda/adopted_buffers.hpp>

namespace towline::cuda {
namespace {

constexpr auto kSweepPeriod = std::chrono::seconds(1);

Region extent_of(const std::vector<Backing>& backings) {
  const uint64_t start = backings.front().region.start;
  return {start, backings.back().region.end() - start};
}

}  // namespace

AdoptedBuffers::Backings AdoptedBuffers::find_backings(Region region) const {
  Backings found;
  for (uint64_t next = region.start; next < region.end(); next = found.back().region.end()) {
    const Backing& backing = found.emplace_back(find_backing(context_, next));
    if (!backing.region.contains(backing.block_id == 0 ? region : Region{next, 1})) return {};
  }
  return found;
}

std::shared_ptr<Allocation> AdoptedBuffers::adopt(Region region,
                                                  std::shared_ptr<const void> keeper) {
  const Backings backings = find_backings(region);
  if (backings.empty()) return std::make_shared<Allocation>(device_, region, std::move(keeper));
  std::unique_lock lock(mutex_);
  std::shared_ptr<Allocation>& known = buffers_[backings].allocation;
  if (!known) known = std::make_shared<Allocation>(device_, extent_of(backings), nullptr);
  const auto both =
      std::make_shared<std::pair<std::shared_ptr<const void>, std::shared_ptr<Allocation>>>(
          std::move(keeper), known);
  const bool due = Clock::now() - last_sweep_ > kSweepPeriod;
  lock.unlock();
  if (due) sweep();
  return {both, both->second.get()};
}

MappingsHandle AdoptedBuffers::share(Region region) {
  const Backings mappings = find_backings(region);
  if (mappings.empty() || extent_of(mappings) != region) {
    throw ResourceError("only a whole buffer of ", device_.name(), " can be shared");
  }
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<DescriptorOffer>& offer = buffers_[mappings].offer;
  if (!offer) offer = offer_mappings(context_, mappings);
  MappingsHandle handle{offer->ticket(), {}};
  for (const Backing& mapping : mappings) handle.sizes.push_back(mapping.region.size);
  return handle;
}

void AdoptedBuffers::sweep() {
  const std::scoped_lock lock(mutex_);
  last_sweep_ = Clock::now();
  // Tensors can lie on a great many different runs of the same mappings. So each mapping is looked
  // up once, and when there are too many runs, those that nobody holds are dropped.
  constexpr size_t kMostBuffers = 8192;
  const bool is_crowded = buffers_.size() > kMostBuffers;
  std::map<uint64_t, Backing> found;
  const auto has_gone = [&](const Backing& backing) {
    const auto [now, is_new] = found.try_emplace(backing.region.start);
    if (is_new) now->second = find_backing(context_, backing.region.start);
    return now->second != backing;
  };
  std::erase_if(buffers_, [&](const auto& known) {
    const auto& [backings, buffer] = known;
    return (is_crowded && backings.size() > 1 && buffer.allocation.use_count() <= 1) ||
           std::ranges::any_of(backings, has_gone);
  });
}

void AdoptedBuffers::watch(uint64_t address) {
  const std::scoped_lock lock(mutex_);
  bool is_adopted = false;
  for (auto& [backings, buffer] : buffers_) {
    if (extent_of(backings).contains({address, 1})) is_adopted = buffer.is_watched = true;
  }
  if (!is_adopted || has_thread_) return;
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
    has_thread_ =
        std::ranges::any_of(buffers_, [](const auto& known) { return known.second.is_watched; });
    if (!has_thread_) return;
  }
}

}  // namespace towline::cuda
