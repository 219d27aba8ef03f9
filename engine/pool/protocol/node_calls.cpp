#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/protocol/node_calls.hpp>

namespace towline::pooling {

std::vector<NodeReply> call_nodes(PeerCache& peers, std::span<const NodeCall> calls,
                                  std::optional<Duration> limit) {
  // Connecting and answering each have the limit, so that a node that cannot be reached does not
  // use up the others' time.
  auto deadline = Clock::now() + limit.value_or(kLongestWait);
  const auto await = [&](const Event& step, const NodeCall& call) -> Status {
    if (!limit) return outcome_of(step);
    const Status waited =
        attempt([&] { step.wait(std::max(deadline - Clock::now(), Duration::zero())); });
    if (step.done()) return step.outcome();
    if (waited.code() != Code::kTimeout) waited.check();
    return {Code::kTimeout, text(peers.resolve(call.address), " did not answer in time")};
  };
  std::vector<Event> steps;
  for (const NodeCall& call : calls) steps.push_back(peers.dial(call.address));
  std::vector<NodeReply> replies(calls.size());
  std::vector<std::shared_ptr<std::string>> answers(calls.size());
  for (size_t index = 0; index < calls.size(); ++index) {
    const NodeCall& call = calls[index];
    replies[index].status = await(steps[index], call);
    if (!replies[index].status.ok()) continue;
    if (const std::optional<Peer> peer = peers.find(call.address)) {
      answers[index] = std::make_shared<std::string>();
      steps[index] = peer->ask(kNodeApi.name(), call.request, answers[index]);
    } else {
      replies[index].status = {Code::kConnection, text(peers.resolve(call.address), " hung up")};
    }
  }
  deadline = Clock::now() + limit.value_or(kLongestWait);
  for (size_t index = 0; index < calls.size(); ++index) {
    if (!answers[index]) continue;
    replies[index].status = await(steps[index], calls[index]);
    if (replies[index].status.ok()) replies[index].body = std::move(*answers[index]);
  }
  return replies;
}

std::vector<NodeCapacity> query_capacities(PeerCache& peers, std::span<const NodeRecord> nodes,
                                           SweepMode sweep, std::optional<Duration> limit) {
  std::vector<NodeCall> calls;
  for (const NodeRecord& node : nodes) calls.emplace_back(node.address, SweepRequest{sweep});
  const std::vector<NodeReply> replies = call_nodes(peers, calls, limit);
  std::vector<NodeCapacity> candidates;
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (!replies[index].status.ok()) continue;
    candidates.push_back({nodes[index], decode<SweepRequest::Reply>(replies[index].body)});
  }
  if (candidates.empty() && !replies.empty()) replies.front().status.check();
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Status& status = replies[index].status;
    if (!status.ok()) peers.report_loss(nodes[index].address, status);
  }
  return candidates;
}

ShareSurvey ask_holders(PeerCache& peers, const VersionRecord& record,
                        const std::set<std::string>& addresses, Duration limit) {
  std::vector<NodeCall> calls;
  calls.reserve(addresses.size());
  for (const auto& address : addresses)
    calls.emplace_back(address, ListSharesRequest{record.content});
  const std::vector<NodeReply> replies = call_nodes(peers, calls, limit);
  const VersionRecord bare = record.where([](const VersionRecord::Share&) { return false; });
  ShareSurvey holders{bare, bare, {}};
  for (size_t index = 0; index < calls.size(); ++index) {
    if (!replies[index].status.ok()) {
      holders.silent.insert(calls[index].address);
      continue;
    }
    const auto [node, shares] = decode<ListSharesRequest::Reply>(replies[index].body);
    for (const ShareStatus& held : shares) {
      holders.all.shares.push_back(
          {node, calls[index].address, record.checked(held.arc), held.survives_restart != 0});
      if (held.dependable != 0) holders.dependable.shares.push_back(holders.all.shares.back());
    }
  }
  return holders;
}

std::string fetch_layout(PeerCache& peers, const VersionRecord& record) {
  const std::set<std::string> holders = record.addresses();
  std::vector addresses(holders.begin(), holders.end());
  Status failure{Code::kNotFound, "no running node holds it"};
  if (!addresses.empty()) {
    // Connected nodes come first. The rest is random, so that readers do not all ask one node.
    std::ranges::rotate(addresses,
                        addresses.begin() + random_value<uint16_t>() % std::ssize(addresses));
    std::ranges::stable_partition(
        addresses, [&](const std::string& address) { return peers.find(address).has_value(); });
  }
  for (const std::string& address : addresses) {
    const NodeCall call(address, GetLayoutRequest{record.content});
    NodeReply reply = std::move(call_nodes(peers, {&call, 1})[0]);
    if (reply.status.ok() && digest_of(reply.body) == record.layout_digest) {
      return std::move(reply.body);
    }
    failure = reply.status.ok() ? Status(Code::kFormat, "its layout is damaged")
                                : explain_loss(record, peers.resolve(address), reply.status);
  }
  failure.within("cannot open ", record.describe()).check();
  return {};
}

Status explain_loss(const VersionRecord& record, const std::string& holder, const Status& why) {
  if (!lacks_share(why)) return why;
  return {Code::kNotFound,
          text(record.describe(), " is gone from ", holder, ": the node restarted without it, or ",
               "the version was removed while this reader was out of touch")};
}

}  // namespace towline::pooling
