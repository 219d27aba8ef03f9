#include <algorithm>

#include <towline/common/random.hpp>
#include <towline/engine/base/read_ahead.hpp>
#include <towline/engine/pool/client/read_changes.hpp>
#include <towline/engine/pool/protocol/change_costs.hpp>
#include <towline/engine/pool/protocol/requests.hpp>

namespace towline::pooling {
namespace {

constexpr size_t kRequestsForANode = 4;

/// One request to one node, and the caller's query that each of its own belongs to.
struct ChangesCall {
  std::string address;
  ReadChangesRequest request;
  std::vector<size_t> queries = {};
  uint64_t bytes = 0;
};

class ChangesCalls {
 public:
  ChangesCalls(const ExtentMap& extent_map, uint64_t rate) : extent_map_(extent_map), rate_(rate) {}

  /// Returns false if some of the query's bytes have no holder.
  bool add(const ChangeQuery& query, size_t index) {
    const VersionRecord& record = extent_map_.record();
    for (const auto& [extent, part] : query.plan.split(Plan::Side::kSource, record.extent_size)) {
      const std::span replicas = extent_map_.replicas_of(extent);
      if (replicas.empty()) return false;
      // The first replicas got the changes from the publisher. A later copy has to compare.
      const size_t choices = std::min<uint64_t>(replicas.size(), record.info.replicas);
      ChangesCall& call = open_call(record.shares[replicas[salt_ % choices].share].address);
      if (call.queries.empty() || call.queries.back() != index) {
        call.queries.push_back(index);
        call.request.queries.push_back({ContentId{query.since}, query.width, query.values, 0, {}});
      }
      WantedChanges& wanted = call.request.queries.back();
      wanted.runs.insert(wanted.runs.end(), part.runs().begin(), part.runs().end());
      if (!query.only_if_unchanged) wanted.most += most_changes(part.nbytes(), query.width, rate_);
      call.bytes += part.nbytes();
    }
    return true;
  }

  std::vector<ChangesCall> calls;
  /// The call that is being filled for each node.
  std::map<std::string, size_t> open;

 private:
  ChangesCall& open_call(const std::string& address) {
    const auto found = open.find(address);
    if (found != open.end() && calls[found->second].bytes < ReadChangesRequest::kUsualBytes) {
      return calls[found->second];
    }
    open[address] = calls.size();
    return calls.emplace_back(address, ReadChangesRequest{extent_map_.record().content, {}});
  }

  const ExtentMap& extent_map_;
  const uint64_t rate_;
  const uint32_t salt_ = random_value<uint32_t>();
};

}  // namespace

std::vector<ChangeAnswer> read_changes(PeerCache& peers, const ExtentMap& extent_map,
                                       std::span<const ChangeQuery> queries, uint64_t rate) {
  ChangesCalls planned(extent_map, rate);
  std::vector<ChangeAnswer> answers(queries.size());
  for (size_t index = 0; index < queries.size(); ++index) {
    const ChangeQuery& query = queries[index];
    const bool is_current = ContentId{query.since} == extent_map.record().content;
    if (is_current || planned.add(query, index)) answers[index].emplace();
  }
  for (const auto& [address, call] : planned.open) peers.dial(address);
  std::map<std::string, Peer> nodes;
  for (const auto& open : planned.open) {
    static_cast<void>(
        attempt_unless_interrupted([&] { nodes.emplace(open.first, peers.connect(open.first)); }));
  }

  using Pending = std::optional<rpc::PendingReply<ReadChangesRequest::Reply>>;
  const auto ask = [&](size_t number) {
    const ChangesCall& call = planned.calls[number];
    const auto node = nodes.find(call.address);
    return node == nodes.end() ? Pending() : kNodeApi.ask(node->second, call.request);
  };
  const auto take_answers = [&](const Pending& pending, size_t number) {
    const std::vector<size_t>& asked = planned.calls[number].queries;
    ReadChangesRequest::Reply reply;
    if (pending) static_cast<void>(attempt_unless_interrupted([&] { reply = pending->get(); }));
    reply.resize(asked.size());
    for (size_t part = 0; part < asked.size(); ++part) {
      ChangeAnswer& answer = answers[asked[part]];
      ChangeAnswer& blocks = reply[part];
      if (!blocks) answer.reset();
      if (answer && blocks) std::ranges::move(*blocks, std::back_inserter(*answer));
    }
  };
  ReadAhead<Pending>(planned.calls.size()).run(kRequestsForANode * nodes.size(), ask, take_answers);
  return answers;
}

uint64_t slowest_rate(PeerCache& peers, const std::set<std::string>& addresses) {
  uint64_t rate = UINT64_MAX;
  for (const std::string& address : addresses) peers.dial(address);
  for (const std::string& address : addresses) {
    static_cast<void>(attempt_unless_interrupted(
        [&] { rate = std::min(rate, nominal_rate(peers.connect(address))); }));
  }
  return rate;
}

}  // namespace towline::pooling
