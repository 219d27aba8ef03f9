#include <algorithm>
#include <numeric>
#include <queue>

#include <towline/common/units.hpp>
#include <towline/engine/pool/protocol/spread.hpp>

namespace towline::pooling {

void apportion(Record& record, std::span<const Vacancy> vacancies) {
  const VersionInfo& info = record.info;
  if (info.replicas > vacancies.size()) {
    throw ResourceError(quote(info.name), " needs ", info.replicas,
                        info.replicas == 1 ? " node" : " nodes",
                        ", one for each replica, and the pool has ", vacancies.size(),
                        " that can be reached (start more with `towline serve --join`)");
  }
  std::vector<uint64_t> counts(vacancies.size());
  // Each extent goes to the node with the highest claim, as seats do by Sainte-Laguë's method.
  std::priority_queue<std::tuple<uint64_t, uint64_t, size_t>> claims;
  const auto claim = [&](size_t index) {
    const Vacancy& node = vacancies[index];
    const uint64_t most =
        node.free >= info.nbytes ? record.extents() : node.free / record.extent_size;
    if (counts[index] < most)
      claims.emplace(node.capacity / (2 * counts[index] + 1), node.free, index);
  };
  for (size_t index = 0; index < vacancies.size(); ++index) claim(index);
  uint64_t left = record.extents() * info.replicas;
  for (; left > 0 && !claims.empty(); --left) {
    const size_t winner = std::get<2>(claims.top());
    claims.pop();
    ++counts[winner];
    claim(winner);
  }
  if (left > 0) {
    uint64_t free = 0;
    uint64_t capacity = 0;
    for (const Vacancy& node : vacancies) {
      free += node.free;
      capacity += node.capacity;
    }
    throw ResourceError(
        "the pool is full: ", quote(info.name), " needs ", format_bytes(info.nbytes),
        info.replicas == 1 ? ""
                           : text(" for each of ", info.replicas, " replicas, on different nodes"),
        ", and ", format_bytes(free), " of ", format_bytes(capacity),
        " are free (remove old versions, or add a node)");
  }
  record.holders.clear();
  for (size_t index = 0; index < vacancies.size(); ++index) {
    const NodeRecord& node = vacancies[index].node;
    if (counts[index] > 0) record.holders.push_back({node.id, node.address, counts[index]});
  }
}

Spread::Spread(Record record) : record_(std::move(record)) {
  // The holders' counts lie end to end on a line that has a lap for each replica. None is longer
  // than a lap, so one place in different laps belongs to different holders. Extents step round the
  // lap by the golden ratio, which scatters neighbours best.
  const uint64_t lap = record_.extents();
  uint64_t step = lap * 618'034 / 1'000'000;
  while (std::gcd(step, lap) != 1) ++step;
  std::vector<uint64_t> ends;
  ends.reserve(record_.holders.size());
  for (const Record::Holder& holder : record_.holders) {
    ends.push_back((ends.empty() ? 0 : ends.back()) + holder.extents);
  }
  std::vector<uint32_t> filled(ends.size());
  for (uint64_t extent = 0; extent < lap; ++extent) {
    for (uint64_t replica = 0; replica < record_.info.replicas; ++replica) {
      const uint64_t place = replica * lap + extent * step % lap;
      const auto holder =
          static_cast<uint32_t>(std::ranges::upper_bound(ends, place) - ends.begin());
      replicas_.push_back({holder, filled[holder]++});
    }
  }
}

std::span<const Spread::Replica> Spread::replicas_of(uint64_t extent) const {
  return std::span(replicas_).subspan(extent * record_.info.replicas, record_.info.replicas);
}

uint64_t Spread::share_size(size_t holder) const {
  const uint64_t size = record_.holders[holder].extents * record_.extent_size;
  const bool has_last =
      std::ranges::count(replicas_of(record_.extents() - 1), holder, &Replica::holder) > 0;
  return has_last ? size - (record_.extents() * record_.extent_size - record_.info.nbytes) : size;
}

uint64_t Spread::fewest_replicas(const std::vector<bool>& alive) const {
  uint64_t fewest = record_.info.replicas;
  for (uint64_t extent = 0; extent < record_.extents(); ++extent) {
    const auto is_alive = [&](Replica replica) { return alive[replica.holder]; };
    fewest = std::min<uint64_t>(fewest, std::ranges::count_if(replicas_of(extent), is_alive));
  }
  return fewest;
}

void Spread::add_in_share(Plan& plan, const Plan& part, Plan::Side side, uint64_t extent,
                          Replica replica) const {
  const uint64_t skipped = (extent - replica.slot) * record_.extent_size;
  for (Run run : part.runs()) {
    (side == Plan::Side::kSource ? run.source : run.destination) -= skipped;
    plan.add(run);
  }
}

}  // namespace towline::pooling
