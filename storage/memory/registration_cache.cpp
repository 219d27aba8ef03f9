#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include <towline/common/error.hpp>
#include <towline/common/process.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/registration_cache.hpp>

namespace towline {
namespace {

// Tensors on a heap have holes between them, which hold other things or nothing. Reaching across a
// hole pins it, and ties the lives of both sides, so that is only done to save many registrations.
constexpr size_t kFewRegistrations = 8;
constexpr uint64_t kWidestHole = 2 * kMiB;
constexpr uint64_t kBytesForEachInHoles = 16;

bool is_mapped(Region region) {
  const uint64_t start = align_down(region.start, page_size());
  return ::msync(Region{start, 0}.pointer(), region.end() - start, MS_ASYNC) == 0;
}

Region hull(std::span<const Region> ordered) {
  return {ordered.front().start, ordered.back().end() - ordered.front().start};
}

/// The first of `ordered`, and those after it that can share its registration.
std::span<const Region> first_neighbours(std::span<const Region> ordered, uint64_t max_region) {
  uint64_t in_holes = 0;
  size_t count = 1;
  for (; count < ordered.size(); ++count) {
    const uint64_t end = ordered[count - 1].end();
    const Region hole{end, ordered[count].start - end};
    const uint64_t reach = hull(ordered.first(count + 1)).size;
    in_holes += hole.size;
    if (hole.size > kWidestHole || in_holes > reach / kBytesForEachInHoles || reach > max_region ||
        !is_mapped(hole)) {
      break;
    }
  }
  return ordered.first(count);
}

/// The allocations behind some spans, by where those lie.
class Owners {
 public:
  explicit Owners(std::span<const Span> spans) {
    std::vector<Region> regions;
    for (const Span& span : spans) {
      if (span.size == 0) continue;
      regions.push_back(span.region());
      ordered_.push_back(&span);
    }
    std::ranges::sort(ordered_, {}, start_of);
    stretches_ = merge_regions(std::move(regions), page_size());
  }

  /// The spans' union. Each of its pages holds bytes of an owner, so it stays mapped with them.
  std::span<const Region> stretches() const { return stretches_; }

  /// The spans of every stretch that `region` meets.
  std::span<const Span* const> around(Region region) const {
    const auto first = std::ranges::upper_bound(stretches_, region.start, {}, &Region::end);
    const auto last = std::ranges::lower_bound(stretches_, region.end(), {}, &Region::end);
    return {std::ranges::lower_bound(ordered_, first->start, {}, start_of),
            std::ranges::lower_bound(ordered_, last->end(), {}, start_of)};
  }

 private:
  static uint64_t start_of(const Span* span) { return span->region().start; }

  std::vector<const Span*> ordered_;
  std::vector<Region> stretches_;
};

}  // namespace

struct RegistrationCache::State : std::enable_shared_from_this<State> {
  struct Row {
    Region region;
    std::shared_ptr<Entry> entry;
  };

  /// Disjoint rows by where they end, so that `upper_bound(address)` finds the one to look at.
  /// Holes are in no row: their pages can be unmapped at any time.
  using Table = std::map<uint64_t, Row>;

  struct Found {
    std::vector<Registration> parts;
    std::vector<Region> missing;  ///< None is above `max_region`.
  };

  Registrar registrar;
  uint64_t max_region = 0;
  ProcessMark process;
  /// Held by the one thread that may add entries. Registering can take seconds, in which hits and
  /// evictions, which only need `mutex`, must go on.
  std::mutex registering;
  std::mutex mutex;
  std::array<Table, 4> tables;

  Table& table(Access access) { return tables.at(static_cast<size_t>(access)); }

  Found look_up(std::span<const Region> stretches, Access access);
  /// Covers `regions` with one registration.
  std::shared_ptr<Entry> add(std::span<const Region> regions, Access access, const Owners& owners);
  /// Covers `regions` with as few as their holes allow; or else with none, and returns false.
  bool add_across_holes(std::span<const Region> regions, Access access, const Owners& owners);
};

class RegistrationCache::Entry final : public Allocation::Dependent {
 public:
  Entry(std::weak_ptr<State> cache, Access access, std::span<const Region> regions,
        std::shared_ptr<void> handle)
      : cache_(std::move(cache)),
        access_(access),
        regions_(regions.begin(), regions.end()),
        handle_(std::move(handle)) {}

  const std::shared_ptr<void>& handle() const { return handle_; }

  void owner_died() noexcept override { evict(); }

  void evict() noexcept {
    const auto cache = cache_.lock();
    // A forked child shares the parent's device: it must not deregister the parent's memory.
    if (!cache || cache->process.inherited()) return;
    const std::scoped_lock lock(cache->mutex);
    State::Table& table = cache->table(access_);
    for (const Region& region : regions_) {
      const auto found = table.find(region.end());
      if (found != table.end() && found->second.entry.get() == this) table.erase(found);
    }
  }

 private:
  std::weak_ptr<State> cache_;
  Access access_;
  std::vector<Region> regions_;
  std::shared_ptr<void> handle_;
};

auto RegistrationCache::State::look_up(std::span<const Region> stretches, Access access) -> Found {
  Found found;
  const std::scoped_lock lock(mutex);
  for (const Region& wanted : stretches) {
    for (uint64_t at = wanted.start; at < wanted.end();) {
      const auto next = table(access).upper_bound(at);
      const uint64_t cached = next == table(access).end() ? UINT64_MAX : next->second.region.start;
      if (cached > at) {
        const uint64_t size = std::min(std::min(wanted.end(), cached) - at, max_region);
        at = found.missing.emplace_back(Region{at, size}).end();
        continue;
      }
      const auto& [region, entry] = next->second;
      at = region.end();
      if (found.parts.empty() || found.parts.back().region != region) {
        found.parts.push_back({region, entry->handle()});
      }
    }
  }
  return found;
}

auto RegistrationCache::State::add(std::span<const Region> regions, Access access,
                                   const Owners& owners) -> std::shared_ptr<Entry> {
  auto entry =
      std::make_shared<Entry>(weak_from_this(), access, regions, registrar(hull(regions), access));
  for (const Span* span : owners.around(hull(regions))) span->owner->add_dependent(entry);
  const std::scoped_lock lock(mutex);
  for (const Region& region : regions) table(access).emplace(region.end(), Row{region, entry});
  return entry;
}

bool RegistrationCache::State::add_across_holes(std::span<const Region> regions, Access access,
                                                const Owners& owners) {
  std::vector<std::shared_ptr<Entry>> added;
  const Status status = attempt([&] {
    while (!regions.empty()) {
      const std::span near = first_neighbours(regions, max_region);
      regions = regions.subspan(near.size());
      added.push_back(add(near, access, owners));
    }
  });
  if (status.ok()) return true;
  // A hole may be a guard page, or be what took the process over its locked-memory limit.
  for (const auto& entry : added) entry->evict();
  return false;
}

const Registration* RegisteredMemory::find(uint64_t address) const {
  const auto found = std::ranges::upper_bound(
      parts_, address, {}, [](const Registration& part) { return part.region.end(); });
  return found != parts_.end() && found->region.start <= address ? &*found : nullptr;
}

RegistrationCache::RegistrationCache(Registrar registrar, uint64_t max_region)
    : state_(std::make_shared<State>()) {
  state_->registrar = std::move(registrar);
  state_->max_region = max_region;
}

RegisteredMemory RegistrationCache::acquire(std::span<const Span> spans, Access access) {
  const Owners owners(spans);
  std::unique_lock registering(state_->registering, std::defer_lock);
  while (true) {
    auto [parts, missing] = state_->look_up(owners.stretches(), access);
    if (missing.empty()) return RegisteredMemory(std::move(parts));
    parts.clear();
    if (!registering.owns_lock()) {
      registering.lock();  // Then look again: whoever held it may have filled the gaps.
      continue;
    }
    const bool bridges = access != Access::kRemoteWrite && missing.size() > kFewRegistrations;
    if (bridges && state_->add_across_holes(missing, access, owners)) continue;
    for (const Region& region : missing) state_->add({&region, 1}, access, owners);
  }
}

}  // namespace towline
