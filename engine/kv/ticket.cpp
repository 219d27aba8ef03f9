#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/engine/kv/ticket.hpp>

namespace towline::kv {
namespace {

constexpr std::string_view kTicketMark = "towline-kv";

/// Maps the index of each ticket that `rank` reads to the heads that it takes from that ticket.
std::map<size_t, HeadRange> heads_by_ticket(const std::vector<Ticket>& tickets, HeadRange wanted,
                                            int64_t rank) {
  std::map<size_t, HeadRange> taken;
  for (int64_t head = wanted.first; head < wanted.end();) {
    std::vector<size_t> holders;
    for (size_t index = 0; index < tickets.size(); ++index) {
      const HeadRange& held = tickets[index].source.heads;
      if (held.first <= head && head < held.end()) holders.push_back(index);
    }
    if (holders.empty()) {
      throw MismatchError("no ticket has head ", head, " of ", wanted.total,
                          " (pass one from each prefill rank)");
    }
    const size_t chosen = holders[rank % holders.size()];
    const int64_t end = std::min(wanted.end(), tickets[chosen].source.heads.end());
    taken[chosen] = {head, end - head, wanted.total};
    head = end;
  }
  return taken;
}

}  // namespace

std::string OfferSource::name() const { return text("kv-", id); }

std::ostream& operator<<(std::ostream& out, const OfferSource& source) {
  const auto& [address, id, heads] = source;
  return out << kTicketMark << ' ' << kFormat << ' ' << address << ' ' << id << ' ' << heads.first
             << ' ' << heads.count << ' ' << heads.total;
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
  auto& [address, id, heads] = ticket.source;
  in >> address >> id >> heads.first >> heads.count >> heads.total >> ticket.number;
  if (!in || str(text(ticket.source), ticket.number) != written || heads.first < 0 ||
      heads.count < 0 || heads.first > heads.total || heads.count > heads.total - heads.first) {
    throw FormatError(quote(written.substr(0, kShown)), " is not a ticket");
  }
  return ticket;
}

std::vector<PullAssignment> assign_heads(std::vector<std::string> written, int64_t rank,
                                         int64_t ranks, int64_t total_heads) {
  std::ranges::sort(written);
  std::vector<Ticket> tickets;
  for (const std::string& each : written) {
    const int64_t total = tickets.emplace_back(Ticket::parse(each)).source.heads.total;
    if (total != total_heads) {
      throw MismatchError("the number of KV heads is ", total, " in the ticket and ", total_heads,
                          " here (give each side its `ranks`, and `heads` if they share some)");
    }
  }
  const auto cache_of = [](const Ticket& ticket) { return ticket.source.id; };
  if (std::ranges::adjacent_find(tickets, {}, cache_of) != tickets.end()) {
    throw InvalidArgumentError("two tickets are from one cache (pass one from each prefill rank)");
  }
  std::vector<int64_t> readers(tickets.size());
  std::map<size_t, HeadRange> own;
  for (int64_t other = 0; other < ranks; ++other) {
    auto taken = heads_by_ticket(tickets, HeadRange::of_rank(other, ranks, total_heads), other);
    for (const auto& [index, heads] : taken) ++readers[index];
    if (other == rank) own = std::move(taken);
  }
  std::vector<PullAssignment> assignments;
  for (size_t index = 0; index < tickets.size(); ++index) {
    if (const auto found = own.find(index); found != own.end()) {
      assignments.push_back({tickets[index], found->second, readers[index]});
    } else if (readers[index] == 0 && static_cast<int64_t>(index) % ranks == rank) {
      assignments.push_back({tickets[index], {}, 1});
    }
  }
  return assignments;
}

}  // namespace towline::kv
