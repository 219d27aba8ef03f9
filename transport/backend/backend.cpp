#include <algorithm>
#include <map>

#include <towline/transport/backend/backend.hpp>

namespace towline {

std::set<const Allocation*> GrantedMemory::whole_allocations() const {
  if (footprint) return {};
  // Allocations of memory from cuMemCreate may overlap, so the bytes of all are taken together.
  std::set<const Allocation*> owners;
  std::vector<Region> covered;
  for (const Span& span : memory.spans()) {
    const Allocation& owner = *span.owner;
    if (!owner.file() && owner.device() == nullptr) continue;
    covered.push_back(span.region());
    if (!owners.insert(&owner).second) continue;
    covered.insert(covered.end(), owner.padding().begin(), owner.padding().end());
  }
  covered = merge_regions(std::move(covered));
  std::erase_if(owners, [&](const Allocation* owner) {
    const auto after = std::ranges::upper_bound(covered, owner->region().start, {}, &Region::start);
    return after == covered.begin() || !std::prev(after)->contains(owner->region());
  });
  return owners;
}

std::string LinkSetup::exchange(std::string_view first_offer) const {
  const Event answered;
  const auto answer = std::make_shared<std::string>();
  offer(0, first_offer, [answered, answer](Status status, std::string reply) {
    *answer = std::move(reply);
    answered.set(std::move(status));
  });
  answered.wait();
  return std::move(*answer);
}

}  // namespace towline
