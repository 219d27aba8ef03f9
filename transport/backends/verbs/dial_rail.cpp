#include <towline/transport/backends/verbs/dial_rail.hpp>
#include <towline/transport/backends/verbs/pairing.hpp>

namespace towline::verbs {
namespace {

using DialPtr = std::shared_ptr<const RailDial>;

/// This side's end of a rail, while the target is making its own.
struct OfferedEnd {
  std::shared_ptr<const PortState> port;
  uint16_t partition = 0;
  QueuePairs pairs;
};

void on_setup_thread(const DialPtr& dial, const Task& step) {
  const Status posted = attempt([&] {
    dial->resources.setup_threads.post([dial, step] {
      if (const Status status = attempt(step); !status.ok()) dial->on_failure(status);
    });
  });
  if (!posted.ok()) dial->on_failure(posted);
}

std::string describe_rail(const OfferedEnd& end, const PortState& remote) {
  const PortState& local = *end.port;
  const auto both = [](int here, int there) {
    return here == there ? text(here) : text(here, " here and ", there, " there");
  };
  const std::string path =
      local.ethernet ? text(local.gid.describe(), " to ", remote.gid.describe(), ", traffic class ",
                            both(local.traffic_class, remote.traffic_class))
                     : text("LID ", local.lid, " to LID ", remote.lid, ", partition ",
                            spell_partition_key(end.partition | 0x8000U));
  return text(path, ", service level ", both(local.service_level, remote.service_level), ", ",
              end.pairs.size(), " queue pairs");
}

void finish_dial(const RailDial& dial, OfferedEnd& end, const RailEnd& answer) {
  connect_pairs(end.pairs, *end.port, answer, dial.resources.options.rail_timeout);
  dial.on_connected(describe_rail(end, answer.port.value));
  dial.rail->attach(std::move(end.pairs), end.port);
}

void send_offer(const DialPtr& dial) {
  const auto [local_port, remote_port] = dial->rail->ports();
  const std::shared_ptr<VerbsDevice>& device = dial->resources.devices[local_port];
  const auto end = std::make_shared<OfferedEnd>(device->state());
  const PortState& local = *end->port;
  if (!local.works()) throw ConnectionError(local.describe(), ": ", local.problem);
  end->partition = shared_partition(local, dial->remote);
  Completions& completions = dial->resources.posting.port(local_port).completions;
  while (end->pairs.size() < 1 + count_bulk_pairs(local, dial->remote)) {
    end->pairs.push_back(std::make_unique<QueuePair>(
        device, local, end->partition, QueuePairRole::kInitiator, completions.reserve_room()));
  }
  dial->offer(encode(RailOffer{remote_port, end->partition, describe_end(local, end->pairs)}),
              [dial, end](const Status& status, std::string reply) {
                on_setup_thread(dial, [dial, end, status, reply = std::move(reply)] {
                  status.check();
                  finish_dial(*dial, *end, decode<RailEnd>(reply));
                });
              });
}

}  // namespace

void dial_rail(const std::shared_ptr<const RailDial>& dial) {
  on_setup_thread(dial, [dial] { send_offer(dial); });
}

}  // namespace towline::verbs
