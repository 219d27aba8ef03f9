#include <algorithm>
#include <map>
#include <mutex>

#include <towline/common/process.hpp>
#include <towline/storage/memory/registration_cache.hpp>

namespace towline {
namespace {

bool is_remote(Access access) {
  return access == Access::kRemoteRead || access == Access::kRemoteWrite;
}

/// Identifies registrations that can stand in for each other. They have the same access, and lie
/// either in host memory or in the same allocation of a device.
struct RegistrationKind {
  Access access;
  const Allocation* on_device = nullptr;

  auto operator<=>(const RegistrationKind&) const = default;
};

/// Indexes spans of one kind by address, to find the allocations that a registration depends on.
class SpanOwners {
 public:
  SpanOwners(std::vector<const Span*> spans, RegistrationKind kind, bool exact)
      : ordered_(std::move(spans)) {
    const bool whole = kind.on_device != nullptr && !is_remote(kind.access);
    std::vector<Region> regions;
    regions.reserve(ordered_.size());
    for (const Span* span : ordered_) {
      regions.push_back(whole ? span->owner->region() : span->region());
    }
    std::ranges::sort(ordered_, {}, start_of);
    merged_ = merge_regions(std::move(regions), exact ? 1 : page_size());
  }

  /// Returns the spans' union. Each of its pages holds bytes of an owner, so it stays mapped while
  /// the owners live.
  std::span<const Region> merged() const { return merged_; }

  /// Returns the spans of every merged region that `region` overlaps.
  std::span<const Span* const> around(Region region) const {
    const auto first = std::ranges::upper_bound(merged_, region.start, {}, &Region::end);
    const auto last = std::ranges::lower_bound(merged_, region.end(), {}, &Region::end);
    return {std::ranges::lower_bound(ordered_, first->start, {}, start_of),
            std::ranges::lower_bound(ordered_, last->end(), {}, start_of)};
  }

 private:
  static uint64_t start_of(const Span* span) { return span->region().start; }

  std::vector<const Span*> ordered_;
  std::vector<Region> merged_;
};

/// Trims the parts so that none overlap, since two allocations may describe the same memory of a
/// device.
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

struct RegistrationCache::RegistrationIndex : std::enable_shared_from_this<RegistrationIndex> {
  struct RegisteredRange {
    Region region;
    std::shared_ptr<CachedRegistration> entry;
  };

  /// Holds disjoint ranges, keyed by their ends, so that `upper_bound(address)` finds the only one
  /// that can hold the address.
  using RangeTable = std::map<uint64_t, RegisteredRange>;

  struct RangeLookup {
    std::vector<Registration> parts;
    std::vector<Region> missing;  ///< Each is at most `max_region` bytes.
    /// Entries that were too wide. They are deregistered when this lookup is dropped, with no lock
    /// held.
    std::vector<std::shared_ptr<CachedRegistration>> replaced;
  };

  Registrar registrar;
  uint64_t max_region = 0;
  RemoteBounds bounds = RemoteBounds::kExact;
  ProcessMark process;
  /// Only the thread that holds this mutex may add entries. Registering can take seconds, and
  /// meanwhile hits and evictions must go on, so those need only `mutex`.
  std::mutex registering;
  std::mutex mutex;
  std::map<RegistrationKind, RangeTable> tables;

  bool is_exact(RegistrationKind kind) const {
    return bounds == RemoteBounds::kExact && is_remote(kind.access);
  }
  std::vector<Registration> cover(const SpanOwners& owners, RegistrationKind kind,
                                  Allocation* lifetime);
  RangeLookup look_up(std::span<const Region> merged, RegistrationKind kind, Allocation* lifetime);
  void add(Region region, RegistrationKind kind, const SpanOwners& owners, Allocation* lifetime);
};

class RegistrationCache::CachedRegistration final
    : public Allocation::Dependent,
      public std::enable_shared_from_this<CachedRegistration> {
 public:
  CachedRegistration(std::weak_ptr<RegistrationIndex> cache, RegistrationKind kind, Region region,
                     std::shared_ptr<void> handle)
      : cache_(std::move(cache)), kind_(kind), region_(region), handle_(std::move(handle)) {}

  const std::shared_ptr<void>& handle() const { return handle_; }

  /// Keeps this entry in the cache while `lifetime` lives. If `lifetime` is null, the entry stays
  /// while its memory's owners live. Call it under the cache's mutex.
  void keep_for(Allocation* lifetime) {
    outlives_users_ |= lifetime == nullptr;
    if (outlives_users_ || users_.contains(lifetime)) return;
    auto user = std::make_shared<LifetimeWatcher>(weak_from_this(), lifetime);
    lifetime->add_dependent(user);
    users_.emplace(lifetime, std::move(user));
  }

  void owner_died() noexcept override { release(nullptr); }

 private:
  /// Tells an entry that one of the lifetimes that it is kept for has ended.
  class LifetimeWatcher final : public Allocation::Dependent {
   public:
    LifetimeWatcher(std::weak_ptr<CachedRegistration> entry, const Allocation* lifetime)
        : entry_(std::move(entry)), lifetime_(lifetime) {}

    void owner_died() noexcept override {
      if (const auto entry = entry_.lock()) entry->release(lifetime_);
    }

   private:
    std::weak_ptr<CachedRegistration> entry_;
    const Allocation* lifetime_;
  };

  /// Removes this entry from the cache if `lifetime` was its last user. A null `lifetime` means
  /// that the memory is being freed, so the entry always goes.
  void release(const Allocation* lifetime) noexcept {
    const auto cache = cache_.lock();
    // A forked child shares the parent's device: it must not deregister the parent's memory.
    if (!cache || cache->process.inherited()) return;
    const std::scoped_lock lock(cache->mutex);
    if (lifetime != nullptr) {
      users_.erase(lifetime);
      if (outlives_users_ || !users_.empty()) return;
    }
    const auto of_kind = cache->tables.find(kind_);
    if (of_kind == cache->tables.end()) return;
    RegistrationIndex::RangeTable& table = of_kind->second;
    const auto found = table.find(region_.end());
    if (found != table.end() && found->second.entry.get() == this) table.erase(found);
    if (table.empty()) cache->tables.erase(of_kind);
  }

  std::weak_ptr<RegistrationIndex> cache_;
  RegistrationKind kind_;
  Region region_;
  std::shared_ptr<void> handle_;
  std::map<const Allocation*, std::shared_ptr<LifetimeWatcher>> users_;
  bool outlives_users_ = false;
};

auto RegistrationCache::RegistrationIndex::look_up(std::span<const Region> merged,
                                                   RegistrationKind kind, Allocation* lifetime)
    -> RangeLookup {
  RangeLookup found;
  const std::scoped_lock lock(mutex);
  RangeTable none;
  const auto of_kind = tables.find(kind);
  RangeTable& table = of_kind == tables.end() ? none : of_kind->second;
  for (const Region& wanted : merged) {
    for (uint64_t at = wanted.start; at < wanted.end();) {
      const auto next = table.upper_bound(at);
      const uint64_t cached = next == table.end() ? UINT64_MAX : next->second.region.start;
      if (cached > at) {
        const uint64_t size = std::min(std::min(wanted.end(), cached) - at, max_region);
        at = found.missing.emplace_back(Region{at, size}).end();
        continue;
      }
      const auto& [region, entry] = next->second;
      if (is_exact(kind) && !wanted.contains(region)) {
        // The entry is wider than this grant, so it leaves the cache, though its holders keep it.
        // Its replacement lies inside it, and so serves both grants.
        found.replaced.push_back(entry);
        table.erase(next);
        continue;
      }
      at = region.end();
      if (found.parts.empty() || found.parts.back().region != region) {
        entry->keep_for(lifetime);
        found.parts.push_back({region, entry->handle()});
      }
    }
  }
  return found;
}

void RegistrationCache::RegistrationIndex::add(Region region, RegistrationKind kind,
                                               const SpanOwners& owners, Allocation* lifetime) {
  Device* device = kind.on_device != nullptr ? kind.on_device->device() : nullptr;
  const auto entry = std::make_shared<CachedRegistration>(weak_from_this(), kind, region,
                                                          registrar(region, kind.access, device));
  for (const Span* span : owners.around(region)) span->owner->add_dependent(entry);
  const std::scoped_lock lock(mutex);
  entry->keep_for(lifetime);
  tables[kind].emplace(region.end(), RegisteredRange{region, entry});
}

std::vector<Registration> RegistrationCache::RegistrationIndex::cover(const SpanOwners& owners,
                                                                      RegistrationKind kind,
                                                                      Allocation* lifetime) {
  std::unique_lock adding(registering, std::defer_lock);
  while (true) {
    auto [parts, missing, replaced] = look_up(owners.merged(), kind, lifetime);
    if (missing.empty()) return std::move(parts);
    parts.clear();
    replaced.clear();
    if (!adding.owns_lock()) {
      adding.lock();  // Look again, since the lock's last holder may have filled the gaps.
      continue;
    }
    for (const Region& region : missing) add(region, kind, owners, lifetime);
  }
}

const Registration* RegisteredMemory::find(uint64_t address) const {
  const auto found = std::ranges::upper_bound(
      parts_, address, {}, [](const Registration& part) { return part.region.end(); });
  return found != parts_.end() && found->region.start <= address ? &*found : nullptr;
}

RegistrationCache::RegistrationCache(Registrar registrar, uint64_t max_region, RemoteBounds bounds)
    : index_(std::make_shared<RegistrationIndex>()) {
  index_->registrar = std::move(registrar);
  index_->max_region = max_region;
  index_->bounds = bounds;
}

RegisteredMemory RegistrationCache::acquire(std::span<const Span> spans, Access access,
                                            Allocation* lifetime) {
  std::map<RegistrationKind, std::vector<const Span*>> by_kind;
  for (const Span& span : spans) {
    if (span.size == 0) continue;
    by_kind[{access, span.owner->device() != nullptr ? span.owner.get() : nullptr}].push_back(
        &span);
  }
  std::vector<Registration> parts;
  for (auto& [kind, some] : by_kind) {
    std::ranges::move(
        index_->cover(SpanOwners(std::move(some), kind, index_->is_exact(kind)), kind, lifetime),
        std::back_inserter(parts));
  }
  if (by_kind.size() > 1) make_disjoint(parts);
  return RegisteredMemory(std::move(parts));
}

}  // namespace towline
