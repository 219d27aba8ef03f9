#include <sys/mman.h>

#include <algorithm>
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
  const Region pages = whole_pages(region);
  return ::msync(pages.pointer(), pages.size, MS_ASYNC) == 0;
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

/// Registrations that can stand in for each other: those for one kind of access, in host memory or
/// in one allocation of a device.
struct Kind {
  Access access;
  const Allocation* on_device = nullptr;

  auto operator<=>(const Kind&) const = default;
};

/// The allocations behind some spans of one kind, by where those lie.
class Owners {
 public:
  Owners(std::vector<const Span*> spans, Kind kind) : ordered_(std::move(spans)) {
    const bool whole = kind.on_device != nullptr && kind.access != Access::kRemoteWrite;
    std::vector<Region> regions;
    regions.reserve(ordered_.size());
    for (const Span* span : ordered_) {
      regions.push_back(whole ? span->owner->region() : span->region());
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

/// Two allocations may describe the same memory of a device.
void make_disjoint(std::vector<Registration>& parts) {
  std::ranges::sort(parts, {}, &Registration::region);
  uint64_t covered = 0;
  for (Registration& part : parts) {
    const uint64_t start = std::max(covered, part.region.start);
    covered = std::max(covered, part.region.end());
    part.region = {start, covered - start};
  }
  std::erase_if(parts, [](const Registration& part) { return part.region.size == 0; });
}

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
  std::map<Kind, Table> tables;

  std::vector<Registration> cover(const Owners& owners, Kind kind);
  Found look_up(std::span<const Region> stretches, Kind kind);
  /// Covers `regions` with one registration.
  std::shared_ptr<Entry> add(std::span<const Region> regions, Kind kind, const Owners& owners);
  /// Covers `regions` with as few as their holes allow; or else with none, and returns false.
  bool add_across_holes(std::span<const Region> regions, Kind kind, const Owners& owners);
};

class RegistrationCache::Entry final : public Allocation::Dependent {
 public:
  Entry(std::weak_ptr<State> cache, Kind kind, std::span<const Region> regions,
        std::shared_ptr<void> handle)
      : cache_(std::move(cache)),
        kind_(kind),
        regions_(regions.begin(), regions.end()),
        handle_(std::move(handle)) {}

  const std::shared_ptr<void>& handle() const { return handle_; }

  void owner_died() noexcept override { evict(); }

  void evict() noexcept {
    const auto cache = cache_.lock();
    // A forked child shares the parent's device: it must not deregister the parent's memory.
    if (!cache || cache->process.inherited()) return;
    const std::scoped_lock lock(cache->mutex);
    State::Table& table = cache->tables[kind_];
    for (const Region& region : regions_) {
      const auto found = table.find(region.end());
      if (found != table.end() && found->second.entry.get() == this) table.erase(found);
    }
    if (table.empty()) cache->tables.erase(kind_);
  }

 private:
  std::weak_ptr<State> cache_;
  Kind kind_;
  std::vector<Region> regions_;
  std::shared_ptr<void> handle_;
};

auto RegistrationCache::State::look_up(std::span<const Region> stretches, Kind kind) -> Found {
  Found found;
  const std::scoped_lock lock(mutex);
  static const Table kNone;
  const auto of_kind = tables.find(kind);
  const Table& table = of_kind == tables.end() ? kNone : of_kind->second;
  for (const Region& wanted : stretches) {
    for (uint64_t at = wanted.start; at < wanted.end();) {
      const auto next = table.upper_bound(at);
      const uint64_t cached = next == table.end() ? UINT64_MAX : next->second.region.start;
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

auto RegistrationCache::State::add(std::span<const Region> regions, Kind kind, const Owners& owners)
    -> std::shared_ptr<Entry> {
  Device* device = kind.on_device != nullptr ? kind.on_device->device() : nullptr;
  auto entry = std::make_shared<Entry>(weak_from_this(), kind, regions,
                                       registrar(hull(regions), kind.access, device));
  for (const Span* span : owners.around(hull(regions))) span->owner->add_dependent(entry);
  const std::scoped_lock lock(mutex);
  for (const Region& region : regions) tables[kind].emplace(region.end(), Row{region, entry});
  return entry;
}

bool RegistrationCache::State::add_across_holes(std::span<const Region> regions, Kind kind,
                                                const Owners& owners) {
  std::vector<std::shared_ptr<Entry>> added;
  const Status status = attempt([&] {
    while (!regions.empty()) {
      const std::span near = first_neighbours(regions, max_region);
      regions = regions.subspan(near.size());
      added.push_back(add(near, kind, owners));
    }
  });
  if (status.ok()) return true;
  // A hole may be a guard page, or be what took the process over its locked-memory limit.
  for (const auto& entry : added) entry->evict();
  return false;
}

std::vector<Registration> RegistrationCache::State::cover(const Owners& owners, Kind kind) {
  std::unique_lock adding(registering, std::defer_lock);
  while (true) {
    auto [parts, missing] = look_up(owners.stretches(), kind);
    if (missing.empty()) return std::move(parts);
    parts.clear();
    if (!adding.owns_lock()) {
      adding.lock();  // Then look again: whoever held it may have filled the gaps.
      continue;
    }
    const bool bridges = kind.access != Access::kRemoteWrite && missing.size() > kFewRegistrations;
    if (bridges && add_across_holes(missing, kind, owners)) continue;
    for (const Region& region : missing) add({&region, 1}, kind, owners);
  }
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
  std::map<Kind, std::vector<const Span*>> by_kind;
  for (const Span& span : spans) {
    if (span.size == 0) continue;
    by_kind[{access, span.owner->device() != nullptr ? span.owner.get() : nullptr}].push_back(
        &span);
  }
  std::vector<Registration> parts;
  for (auto& [kind, some] : by_kind) {
    std::ranges::move(state_->cover(Owners(std::move(some), kind), kind),
                      std::back_inserter(parts));
  }
  if (by_kind.size() > 1) make_disjoint(parts);
  return RegisteredMemory(std::move(parts));
}

}  // namespace towline
