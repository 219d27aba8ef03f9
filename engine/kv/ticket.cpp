#include <algorithm>
#include <numeric>
#include <set>

#include <towline/common/error.hpp>
#include <towline/engine/kv/ticket.hpp>

namespace towline::kv {
namespace {

constexpr std::string_view kTicketMark = "towline-kv";

/// Maps the index of each ticket that `rank` reads to the heads that it takes from that ticket.
std::map<size_t, IndexRange> heads_by_ticket(std::span<const Ticket> tickets, IndexRange wanted,
                                             int64_t rank) {
  std::vector<IndexRange> held;
  for (const Ticket& ticket : tickets) held.push_back(ticket.source.place.heads(wanted.total));
  std::map<size_t, IndexRange> taken;
  for (int64_t head = wanted.first; head < wanted.end();) {
    std::vector<size_t> holders;
    for (size_t index = 0; index < held.size(); ++index) {
      if (held[index].first <= head && head < held[index].end()) holders.push_back(index);
    }
    if (holders.empty()) {
      throw MismatchError("no ticket has head ", head, " of ", wanted.total,
                          " (pass one from each prefill rank)");
    }
    const size_t chosen = holders[rank % holders.size()];
    const int64_t end = std::min(wanted.end(), held[chosen].end());
    taken[chosen] = {head, end - head, wanted.total};
    head = end;
  }
  return taken;
}

std::string with_commas(const Dims& numbers) {
  std::string listed;
  for (const int64_t number : numbers) listed += text(listed.empty() ? "" : ",", number);
  return listed;
}

/// Returns every number of heads that a part which both places have may turn out to have.
std::set<int64_t> possible_totals(const CachePlace& there, const CachePlace& here) {
  const bool are_known =
      there.head_totals[0] != kUnknownHeads && here.head_totals[0] != kUnknownHeads;
  if (are_known && there.layers == here.layers && there.head_totals != here.head_totals) {
    throw MismatchError("the number of KV heads is ", with_commas(there.head_totals),
                        " in the ticket and ", with_commas(here.head_totals),
                        " here (give each side its `ranks`, and `heads` if they share some)");
  }
  std::set<int64_t> totals;
  for (const CachePlace* place : {&there, &here}) {
    for (const int64_t total : place->head_totals) totals.insert(settle_heads(total, there, here));
  }
  return totals;
}

/// Adds the assignments for the tickets of one of prefill's pipeline stages.
void assign_stage(std::span<const Ticket> tickets, const CachePlace& here,
                  std::vector<PullAssignment>& assignments) {
  std::set<int64_t> totals;
  for (const Ticket& ticket : tickets) totals.merge(possible_totals(ticket.source.place, here));
  std::vector<std::set<int64_t>> readers(tickets.size());
  std::vector<HeadsByTotal> own(tickets.size());
  for (const int64_t total : totals) {
    for (int64_t rank = 0; rank < here.ranks; ++rank) {
      for (const auto& [index, heads] :
           heads_by_ticket(tickets, IndexRange::of_rank(rank, here.ranks, total), rank)) {
        readers[index].insert(rank);
        if (rank == here.rank) own[index][total] = heads;
      }
    }
  }
  for (size_t index = 0; index < tickets.size(); ++index) {
    if (readers[index].empty()) readers[index].insert(static_cast<int64_t>(index) % here.ranks);
    if (readers[index].contains(here.rank))
      assignments.push_back({tickets[index], own[index], std::ssize(readers[index])});
  }
}

bool is_sound(const CachePlace& place) {
  const auto& [first, count, total] = place.layers;
  return place.rank >= 0 && place.rank < place.ranks && first >= 0 && count > 0 && first <= total &&
         count <= total - first && !place.head_totals.empty() && place.head_totals[0] >= 0 &&
         std::ranges::is_sorted(place.head_totals);
}

}  // namespace

CachePlace CachePlace::of(const Geometry& geometry, const KvCacheOptions& options) {
  const auto count = static_cast<int64_t>(geometry.layers());
  CachePlace place{options.rank,
                   options.ranks,
                   {options.first_layer, count, options.total_layers.value_or(count)},
                   geometry.head_totals()};
  if (!is_sound(place)) {
    throw InvalidArgumentError("a model of ", place.layers.total, " layers has no ", count,
                               " from layer ", options.first_layer,
                               " on (give a pipeline stage `total_layers`)");
  }
  return place;
}

int64_t settle_heads(int64_t total, const CachePlace& there, const CachePlace& here) {
  return total != kUnknownHeads ? total : std::gcd(there.ranks, here.ranks);
}

std::string OfferSource::name() const { return text("kv-", id); }

std::ostream& operator<<(std::ostream& out, const OfferSource& source) {
  const auto& [rank, ranks, layers, head_totals] = source.place;
  return out << kTicketMark << ' ' << kFormat << ' ' << source.address << ' ' << source.id << ' '
             << rank << ' ' << ranks << ' ' << layers.first << ' ' << layers.count << ' '
             << layers.total << ' ' << with_commas(head_totals);
}

std::string Ticket::str(std::string_view origin, uint64_t number) {
  return text(origin, ' ', number);
}

Ticket Ticket::parse(std::string_view written) {
  constexpr size_t kShown = 100;
  std::istringstream in{std::string(written)};
  in.imbue(std::locale::classic());
  std::string mark;
  int format = 0;
  if (in >> mark >> format && mark == kTicketMark && format != kFormat) {
    throw MismatchError("the ticket is of version ", format, " and this side's is ", kFormat,
                        " (run the same Towline on both)");
  }
  Ticket ticket;
  auto& [address, id, place] = ticket.source;
  in >> address >> id >> place.rank >> place.ranks >> place.layers.first >> place.layers.count >>
      place.layers.total;
  do {
    in >> place.head_totals.emplace_back();
  } while (in.get() == ',');
  in >> ticket.number;
  if (!in || str(text(ticket.source), ticket.number) != written || !is_sound(place)) {
    throw FormatError(quote(written.substr(0, kShown)), " is not a ticket");
  }
  return ticket;
}

std::vector<PullAssignment> assign_offers(std::vector<std::string> written,
                                          const CachePlace& here) {
  std::ranges::sort(written);
  std::set<uint64_t> caches;
  // The stages that have any of this cache's layers are listed by their first and last.
  std::map<std::pair<int64_t, int64_t>, std::vector<Ticket>> stages;
  for (const std::string& each : written) {
    Ticket ticket = Ticket::parse(each);
    if (!caches.insert(ticket.source.id).second) {
      throw InvalidArgumentError(
          "two tickets are from one cache (pass one from each prefill rank)");
    }
    const IndexRange layers = ticket.source.place.layers;
    if (layers.within(here.layers).count > 0)
      stages[{layers.first, layers.end()}].push_back(std::move(ticket));
  }
  std::vector<PullAssignment> assignments;
  int64_t next = here.layers.first;
  for (const auto& [bounds, tickets] : stages) {
    const IndexRange& layers = tickets[0].source.place.layers;
    if (layers.first > next) break;
    if (layers.within(here.layers).first < next)
      throw MismatchError("two stages' tickets have layer ", next - 1);
    assign_stage(tickets, here, assignments);
    // For another model's offer, the pull goes on to fail, which also ends the offer.
    if (layers.total != here.layers.total && !assignments.empty()) return assignments;
    next = layers.end();
  }
  if (next < here.layers.end()) {
    throw MismatchError("no ticket has layer ", next, " of ", here.layers.total,
                        " (pass one from each prefill rank)");
  }
  return assignments;
}

}  // namespace towline::kv
