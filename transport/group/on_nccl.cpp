#include <towline/storage/layout/packing.hpp>
#include <towline/transport/group/on_nccl.hpp>

namespace towline {

void start_nccl(Step& step, Mesh& mesh, int size, Device& device) {
  const TensorSet id = TensorSet::allocate(Layout({{"", View::contiguous({}, {nccl::kIdBytes})}}));
  const bool first = mesh.rank() == 0;
  std::vector<const TensorSet*> send(size, first ? &id : nullptr);
  send[0] = nullptr;
  const std::string version = nccl::version();
  if (first) nccl::make_id(device, id.bytes(""));
  step.trade("the start of NCCL", send, [&](int from, const Layout* /*offered*/) {
    return from == 0 && !first ? std::optional(id) : std::nullopt;
  });
  const auto made =
      std::make_shared<nccl::Communicator>(device, id.bytes(""), mesh.rank(), size, step.watch());
  step.meet("the start of NCCL");
  mesh.set_nccl(made, text(version, " on ", device.name()));
}

bool trade_on_nccl(Step& step, const std::vector<const TensorSet*>& send,
                   std::span<const Step::Arrival> arrivals) {
  const auto is_on = [&](Device& device) {
    return std::ranges::all_of(send,
                               [&](const TensorSet* each) {
                                 return each == nullptr || each->memory().sole_device() == &device;
                               }) &&
           std::ranges::all_of(arrivals, [&](const Step::Arrival& each) {
             return each.into.memory().sole_device() == &device;
           });
  };
  const auto communicator = step.agree_on_nccl(is_on);
  if (!communicator) return false;

  const Location scratch = Location::scratch(&communicator->device());
  std::map<const TensorSet*, Memory> packed;
  std::vector<nccl::Communicator::Parcel> outgoing;
  for (int to = 0; to < std::ssize(send); ++to) {
    if (send[to] == nullptr || to == step.self()) continue;
    if (!packed.contains(send[to])) packed[send[to]] = send[to]->packed(scratch).memory();
    outgoing.push_back({step.members()[to], packed[send[to]]});
  }
  std::vector<TensorSet> landed;
  std::vector<nccl::Communicator::Parcel> incoming;
  for (const Step::Arrival& arrival : arrivals) {
    landed.push_back(TensorSet::allocate(pack_layout(arrival.offered), scratch));
    incoming.push_back({step.members()[arrival.from], landed.back().memory()});
  }
  communicator->exchange(outgoing, incoming, step.watch());
  for (size_t index = 0; index < landed.size(); ++index)
    landed[index].copy_to(arrivals[index].into);
  return true;
}

bool all_reduce_on_nccl(Step& step, const std::string& call, const TensorSet& flat,
                        Reduction reduction) {
  const auto communicator = step.start_part_on_nccl(call, [&](Device& device) {
    return flat.memory().sole_device() == &device &&
           std::ranges::all_of(flat.layout().entries(), [](const Layout::Entry& entry) {
             return nccl::can_reduce(entry.view.dtype);
           });
  });
  if (!communicator) return false;
  communicator->all_reduce(flat, reduction, step.watch());
  step.finish_part();
  return true;
}

}  // namespace towline
