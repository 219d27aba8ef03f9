#include <towline/common/log.hpp>
#include <towline/common/steps.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/protocol/requests.hpp>

namespace towline::pooling {
namespace {

Record place_draft(Client& client, std::string name, const Layout& layout, uint64_t tensors,
                   const PublishOptions& options) {
  if (options.keep == 0)
    throw InvalidArgumentError("`keep` counts the new version, so it is at least 1");
  Record record = Record::draft(std::move(name), layout, layout.serialize(), options.replicas);
  record.info.tensors = tensors;
  apportion(record, client.survey());
  return record;
}

}  // namespace

Draft::Draft(Client& client, std::string name, const Layout& layout, uint64_t tensors,
             const PublishOptions& options)
    : client_(client),
      options_(options),
      spread_(place_draft(client, std::move(name), layout, tensors, options)),
      pin_(client.directory().pin_draft(spread_.record().content)) {
  for (const Record::Holder& holder : spread_.record().holders) holders_.push_back(holder.address);
  ask_holders(node_request(Verb::kReserve)
                  .put_string(spread_.record().serialize())
                  .put_string(layout.serialize())
                  .take());
}

void Draft::ask_holders(const std::string& request) {
  for (const Client::Reply& reply : client_.ask_each(holders_, request)) reply.status.check();
}

VersionInfo Draft::commit() {
  VersionInfo info = spread_.record().info;
  ask_holders(node_request(Verb::kSeal).put(spread_.record().content).take());
  info.version = client_.directory().commit(spread_.record(), *pin_, client_.highest(info.name));
  client_.saw(info);
  pin_ = nullptr;
  // The version stands, whatever becomes of the rest. A holder announces only what it has seen
  // listed.
  try {
    client_.ask_each(holders_, node_request(Verb::kSweep).take());
    if (options_.keep) client_.directory().retain(info.name, *options_.keep);
  } catch (const Error& error) {
    warn(text("older versions of ", quote(info.name), " may remain: ", error.what()));
  }
  return info;
}

void write_draft(Roster& roster, const Spread& spread, const Plan& plan, const Memory& from,
                 const PublishOptions& options) {
  const Record& record = spread.record();
  std::map<uint32_t, std::vector<Plan>> by_holder;
  for (const auto& [extent, part] : plan.split(Plan::Side::kDestination, record.extent_size)) {
    for (const Spread::Replica replica : spread.replicas_of(extent)) {
      std::vector<Plan>& steps = by_holder[replica.holder];
      if (steps.empty() || (options.progress && steps.back().nbytes() >= kStepBytes)) {
        steps.emplace_back();
      }
      spread.add_in_share(steps.back(), part, Plan::Side::kDestination, extent, replica);
    }
  }
  for (const auto& [holder, steps] : by_holder) roster.dial(record.holders[holder].address);
  std::map<uint32_t, Peer> peers;
  for (const auto& [holder, steps] : by_holder) {
    peers.emplace(holder, roster.connect(record.holders[holder].address));
  }
  const std::optional<Event> computed = gate_for(from);
  std::vector<Transfer> writes;
  for (auto& [holder, steps] : by_holder) {
    for (Plan& step : steps) {
      const uint64_t bytes = step.nbytes();
      writes.push_back(peers.at(holder).write_planned(
          record.grant(), {from, std::move(step), false, computed, options.checksum}));
      if (!options.progress) continue;
      options.progress->total += bytes;
      writes.back().on_end([progress = options.progress, bytes](const Status& outcome) {
        if (outcome.ok()) progress->done += bytes;
      });
    }
  }
  Transfer::all(std::move(writes), text("cannot publish ", quote(record.info.name))).finish();
}

}  // namespace towline::pooling
