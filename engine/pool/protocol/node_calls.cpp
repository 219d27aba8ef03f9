#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/protocol/node_calls.hpp>

namespace towline::pooling {

std::vector<NodeReply> call_nodes(PeerCache& roster, std::span<const NodeCall> calls,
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
    return {Code::kTimeout, text(roster.resolve(call.address), " did not answer in time")};
  };
  std::vector<Event> steps;
  for (const NodeCall& call : calls) steps.push_back(roster.dial(call.address));
  std::vector<NodeReply> replies(calls.size());
  std::vector<std::shared_ptr<std::string>> answers(calls.size());
  for (size_t index = 0; index < calls.size(); ++index) {
    const NodeCall& call = calls[index];
    replies[index].status = await(steps[index], call);
    if (!replies[index].status.ok()) continue;
    if (const std::optional<Peer> peer = roster.find(call.address)) {
      answers[index] = std::make_shared<std::string>();
      steps[index] = peer->ask(kNodeService, call.request, answers[index]);
    } else {
      replies[index].status = {Code::kConnection, text(roster.resolve(call.address), " hung up")};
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

std::vector<Vacancy> survey(PeerCache& roster, std::span<const NodeRecord> nodes, Sweep sweep,
                            std::optional<Duration> limit) {
  const std::string request = node_request(Verb::kSweep).put(sweep).take();
  std::vector<NodeCall> calls;
  for (const NodeRecord& node : nodes) calls.push_back({node.address, request});
  const std::vector<NodeReply> replies = call_nodes(roster, calls, limit);
  std::vector<Vacancy> vacancies;
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (!replies[index].status.ok()) continue;
    vacancies.push_back({nodes[index], Decoder(replies[index].body).get<NodeLoad>()});
  }
  if (vacancies.empty() && !replies.empty()) replies.front().status.check();
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Status& status = replies[index].status;
    if (!status.ok()) roster.report_loss(nodes[index].address, status);
  }
  return vacancies;
}

Holders ask_holders(PeerCache& roster, const Record& record, const std::set<std::string>& addresses,
                    Duration limit) {
  const std::string request = node_request(Verb::kShares).put(record.content).take();
  std::vector<NodeCall> calls;
  calls.reserve(addresses.size());
  for (const std::string& address : addresses) calls.push_back({address, request});
  const std::vector<NodeReply> replies = call_nodes(roster, calls, limit);
  const Record bare = record.where([](const Record::Share&) { return false; });
  Holders holders{bare, bare, {}};
  for (size_t index = 0; index < calls.size(); ++index) {
    if (!replies[index].status.ok()) {
      holders.silent.insert(calls[index].address);
      continue;
    }
    Decoder in(replies[index].body);
    for (const auto node = in.get<NodeId>(); !in.empty();) {
      const auto held = in.get<HeldShare>();
      holders.all.shares.push_back(
          {node, calls[index].address, record.checked(held.arc), held.survives_restart != 0});
      if (held.dependable != 0) holders.dependable.shares.push_back(holders.all.shares.back());
    }
  }
  return holders;
}

NodeCall copy_call(std::string address, const Record& sources, const CopyOrder& order) {
  return {std::move(address),
          node_request(Verb::kCopy).put_string(sources.serialize()).put(order).take()};
}

std::string fetch_layout(PeerCache& roster, const Record& record) {
  const std::set<std::string> holders = record.addresses();
  std::vector addresses(holders.begin(), holders.end());
  Status failure{Code::kNotFound, "no running node holds it"};
  if (!addresses.empty()) {
    // Connected nodes come first, and the rest in any order, so that readers do not all ask one.
    std::ranges::rotate(addresses,
                        addresses.begin() + random_value<uint16_t>() % std::ssize(addresses));
    std::ranges::stable_partition(
        addresses, [&](const std::string& address) { return roster.find(address).has_value(); });
  }
  for (const std::string& address : addresses) {
    const NodeCall call{address, node_request(Verb::kLayout).put(record.content).take()};
    NodeReply reply = std::move(call_nodes(roster, {&call, 1})[0]);
    if (reply.status.ok() && digest_of(reply.body) == record.layout_digest) {
      return std::move(reply.body);
    }
    failure = reply.status.ok() ? Status(Code::kFormat, "its layout is damaged")
                                : explain_loss(record, roster.resolve(address), reply.status);
  }
  failure.within(text("cannot open ", record.describe())).check();
  return {};
}

Status explain_loss(const Record& record, const std::string& holder, const Status& why) {
  if (!lacks_share(why)) return why;
  return {Code::kNotFound,
          text(record.describe(), " is gone from ", holder, ": the node restarted without it, or ",
               "the version was removed while this reader was out of touch")};
}

}  // namespace towline::pooling
