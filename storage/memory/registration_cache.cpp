#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>

#include <towline/common/process.hpp>
#include <towline/storage/memory/registration_cache.hpp>

namespace towline {

struct RegistrationCache::State {
  /// Disjoint entries by where they end, so that `upper_bound(address)` finds the one to look at.
  using Table = std::map<uint64_t, std::shared_ptr<Entry>>;

  Registrar registrar;
  uint64_t max_region = 0;
  ProcessMark process;
  /// Held by the one thread that may add entries. Registering can take seconds, in which hits and
  /// evictions, which only need `mutex`, must go on.
  std::mutex registering;
  std::mutex mutex;
  std::array<Table, 4> tables;

  Table& table(Access access) { return tables.at(static_cast<size_t>(access)); }

  /// The first entry that ends after `address`.
  std::optional<Registration> next(Access access, uint64_t address);
};

class RegistrationCache::Entry final : public Allocation::Dependent {
 public:
  Entry(std::weak_ptr<State> cache, Access access, Registration registration)
      : cache_(std::move(cache)), access_(access), registration_(std::move(registration)) {}

  const Registration& registration() const { return registration_; }

  void owner_died() noexcept override {
    const auto cache = cache_.lock();
    // A forked child shares the parent's device: it must not deregister the parent's memory.
    if (!cache || cache->process.inherited()) return;
    const std::scoped_lock lock(cache->mutex);
    State::Table& table = cache->table(access_);
    const auto found = table.find(registration_.region.end());
    if (found != table.end() && found->second.get() == this) table.erase(found);
  }

 private:
  std::weak_ptr<State> cache_;
  Access access_;
  Registration registration_;
};

std::optional<Registration> RegistrationCache::State::next(Access access, uint64_t address) {
  const std::scoped_lock lock(mutex);
  const auto found = table(access).upper_bound(address);
  if (found == table(access).end()) return std::nullopt;
  return found->second->registration();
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
  std::vector<Region> regions;
  std::vector<const Span*> ordered;
  for (const Span& span : spans) {
    if (span.size == 0) continue;
    regions.push_back(span.region());
    ordered.push_back(&span);
  }
  const auto start_of = [](const Span* span) { return span->region().start; };
  std::ranges::sort(ordered, {}, start_of);

  std::vector<Registration> parts;
  std::unique_lock registering(state_->registering, std::defer_lock);
  // Every page of a merged region holds bytes of one of its owners, so it stays mapped with them.
  for (const Region& wanted : merge_regions(std::move(regions), page_size())) {
    const std::span owners(std::ranges::lower_bound(ordered, wanted.start, {}, start_of),
                           std::ranges::lower_bound(ordered, wanted.end(), {}, start_of));
    for (uint64_t at = wanted.start; at < wanted.end();) {
      std::optional<Registration> next = state_->next(access, at);
      if (next && next->region.start <= at) {
        at = next->region.end();
        if (parts.empty() || parts.back().region.end() < at) parts.push_back(std::move(*next));
      } else if (!registering.owns_lock()) {
        registering.lock();  // Then look again: whoever held it may have filled the gap.
      } else {
        const uint64_t end = std::min(wanted.end(), next ? next->region.start : UINT64_MAX);
        next.reset();
        const Region gap{at, std::min(end - at, state_->max_region)};
        auto entry = std::make_shared<Entry>(state_, access,
                                             Registration{gap, state_->registrar(gap, access)});
        for (const Span* span : owners) span->owner->add_dependent(entry);
        const std::scoped_lock lock(state_->mutex);
        state_->table(access).emplace(gap.end(), std::move(entry));
      }
    }
  }
  return RegisteredMemory(std::move(parts));
}

}  // namespace towline
