#include <towline/common/codec.hpp>
#include <towline/transport/backends/verbs/rail_end.hpp>

namespace towline::verbs {
namespace {

class RailTargetEndpoint final : public TargetEndpoint {
 public:
  RailTargetEndpoint(const std::shared_ptr<Device>& device, uint32_t index, Decoder& offer,
                     Duration patience)
      : index_(index),
        pairs_{QueuePair(device, QueuePair::Role::kTarget),
               QueuePair(device, QueuePair::Role::kTarget)} {
    for (QueuePair& pair : pairs_) pair.connect(offer.get_string(), patience);
  }

  std::string answer() const override {
    Encoder out;
    out.put(index_);
    for (const QueuePair& pair : pairs_) out.put_string(pair.endpoint());
    return out.take();
  }

 private:
  uint32_t index_;
  std::array<QueuePair, 2> pairs_;
};

}  // namespace

RailEnd::RailEnd(const std::shared_ptr<Device>& device) {
  if (!device->is_active()) throw ConnectionError(device->describe(), " is down");
  for (auto& pair : pairs_) pair = std::make_unique<QueuePair>(device, QueuePair::Role::kInitiator);
}

std::string RailEnd::offer() const {
  const Gid& gid = pairs_[0]->device().gid();
  Encoder out;
  out.put(gid.address).put(gid.type);
  for (const auto& pair : pairs_) out.put_string(pair->endpoint());
  return out.take();
}

size_t RailEnd::connect(std::string_view answer, Duration patience) {
  Decoder in(answer);
  const auto index = in.get<uint32_t>();
  for (const auto& pair : pairs_) pair->connect(in.get_string(), patience);
  return index;
}

std::unique_ptr<TargetEndpoint> accept_rail(std::span<const std::shared_ptr<Device>> devices,
                                            const TargetEndpointSetup& setup, Duration patience) {
  Decoder offer(setup.offer);
  Gid caller;
  caller.address = offer.get<decltype(caller.address)>();
  caller.type = offer.get<Gid::Type>();
  std::vector<Gid> active;
  std::vector<uint32_t> indices;
  for (uint32_t index = 0; index < devices.size(); ++index) {
    if (!devices[index]->is_active()) continue;
    active.push_back(devices[index]->gid());
    indices.push_back(index);
  }
  if (active.empty()) throw ConnectionError("all of the peer's ports are down");
  const uint32_t chosen = indices[choose_partner(active, caller, setup.slot)];
  return std::make_unique<RailTargetEndpoint>(devices[chosen], chosen, offer, patience);
}

}  // namespace towline::verbs
