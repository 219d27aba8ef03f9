#include <map>

#include <towline/transport/backend/backend.hpp>

namespace towline {

std::set<const Allocation*> GrantedMemory::whole_allocations() const {
  if (footprint) return {};
  std::map<const Allocation*, std::vector<Region>> parts;
  for (const Span& span : memory.spans()) {
    if (span.owner->file() || span.owner->device() != nullptr) {
      parts[span.owner.get()].push_back(span.region());
    }
  }
  std::set<const Allocation*> whole;
  for (auto& [owner, regions] : parts) {
    regions.insert(regions.end(), owner->padding().begin(), owner->padding().end());
    if (merge_regions(std::move(regions)).front() == owner->region()) whole.insert(owner);
  }
  return whole;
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
