#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include <towline/storage/memory/registration_cache.hpp>

namespace towline {

struct RegistrationCache::State {
  /// Disjoint entries by where they end, so that `upper_bound(address)` finds the one to look at.
  using Table = std::map<uint64_t, std::shared_ptr<Entry>>;

  Registrar registrar;
  uint64_t max_region = 0;
  pid_t process = ::getpid();
  std::mutex mutex;
  std::array<Table, 4> tables;

  Table& table(Access access) { return tables.at(static_cast<size_t>(access)); }
};

class RegistrationCache::Entry final : public Allocation::Dependent {
 public:
  Entry(std::weak_ptr<State> cache, Access access, Registration registration)
      : cache_(std::move(cache)), access_(access), registration_(std::move(registration)) {}

  const Registration& registration() const { return registration_; }

  void owner_died() noexcept override {
    const auto cache = cache_.lock();
    // A forked child shares the parent's device: it must not deregister the parent's memory.
    if (!cache || cache->process != ::getpid()) return;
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
  const std::scoped_lock lock(state_->mutex);
  State::Table& table = state_->table(access);
  // Every page of a merged region holds bytes of one of its owners, so it stays mapped with them.
  for (const Region& wanted : merge_regions(std::move(regions), page_size())) {
    const std::span owners(std::ranges::lower_bound(ordered, wanted.start, {}, start_of),
                           std::ranges::lower_bound(ordered, wanted.end(), {}, start_of));
    for (uint64_t at = wanted.start; at < wanted.end(); at = parts.back().region.end()) {
      auto next = table.upper_bound(at);
      const uint64_t cached_from =
          next == table.end() ? wanted.end() : next->second->registration().region.start;
      if (cached_from > at) {
        const Region gap{at, std::min({wanted.end() - at, cached_from - at, state_->max_region})};
        auto entry = std::make_shared<Entry>(state_, access,
                                             Registration{gap, state_->registrar(gap, access)});
        for (const Span* span : owners) span->owner->add_dependent(entry);
        next = table.emplace(gap.end(), std::move(entry)).first;
      }
      const Registration& found = next->second->registration();
      if (parts.empty() || parts.back().region != found.region) parts.push_back(found);
    }
  }
  return RegisteredMemory(std::move(parts));
}

}  // namespace towline
