// This file has the parts of `Collective` that use NCCL. Except in a queue, NCCL is given only
// scratch memory, so an abort leaves no tensor half written, and no kernel at work on one.

#include <towline/common/log.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/transport/group/collective.hpp>
#include <towline/transport/group/exchange_queue.hpp>

namespace towline {

void Collective::start_nccl(Device& device) {
  const TensorSet id = TensorSet::allocate(Layout({{"", View::contiguous({}, {nccl::kIdBytes})}}));
  const std::string version = nccl::version();
  if (self_ == 0) nccl::make_id(device, id.bytes(""));
  broadcast("the start of NCCL", id, 0);
  auto made =
      std::make_shared<nccl::Communicator>(device, id.bytes(""), self_, size(), abort_check());
  barrier("the start of NCCL");
  mesh_.set_nccl(std::move(made), text(version, " on ", device.name()));
}

std::shared_ptr<nccl::Communicator> Collective::agree_on_nccl(
    const std::function<bool(Device&)>& fits) {
  // The body of a kReady message is one of these two words, or "cannot".
  constexpr std::string_view kCan = "can";
  constexpr std::string_view kAborted = "aborted";
  const std::shared_ptr<nccl::Communicator> communicator = mesh_.nccl();
  offered_nccl_ = communicator && fits(communicator->device());
  const std::string_view mine = offered_nccl_ ? kCan : communicator ? "cannot" : kAborted;
  bool agreed = offered_nccl_;
  for (const auto& [rank, theirs] : swap_messages(RankMessageKind::kReady, mine)) {
    if (theirs == kAborted) drop_nccl(text("rank ", rank, " aborted it"));
    agreed &= theirs == kCan;
  }
  offered_nccl_ = false;
  used_nccl_ |= agreed;
  return agreed ? communicator : nullptr;
}

bool Collective::exchange_on_nccl(const SendList& send, std::span<const IncomingTensors> incoming) {
  const auto communicator = agree_on_nccl([&](Device& device) {
    const auto is_on_gpu = [&](const TensorSet* tensors) {
      return tensors == nullptr || tensors->memory().sole_device() == &device;
    };
    return std::ranges::all_of(send, is_on_gpu) &&
           std::ranges::all_of(incoming, [&](const auto& each) { return is_on_gpu(&each.into); });
  });
  if (!communicator) return false;

  const Location scratch = Location::scratch(&communicator->device());
  std::map<const TensorSet*, Memory> packed;
  std::vector<nccl::Communicator::RankBuffer> sends;
  for (int to = 0; to < size(); ++to) {
    if (send[to] == nullptr || to == self_) continue;
    if (!packed.contains(send[to])) packed[send[to]] = send[to]->packed(scratch).memory();
    sends.push_back({members_[to], packed[send[to]]});
  }
  std::vector<TensorSet> landed;
  std::vector<nccl::Communicator::RankBuffer> receives;
  for (const IncomingTensors& each : incoming) {
    landed.push_back(TensorSet::allocate(pack_layout(each.offered), scratch));
    receives.push_back({members_[each.from], landed.back().memory()});
  }
  communicator->exchange(sends, receives, abort_check());
  for (size_t index = 0; index < landed.size(); ++index)
    landed[index].copy_to(incoming[index].into);
  return true;
}

bool Collective::all_reduce_on_nccl(const std::string& call, const TensorSet& flat,
                                    Reduction reduction) {
  send_offers(call);
  collect_offers(call);
  const auto communicator = agree_on_nccl([&](Device& device) {
    const auto takes = [](const Layout::Entry& entry) {
      return nccl::can_reduce(entry.view.dtype);
    };
    return flat.memory().sole_device() == &device &&
           std::ranges::all_of(flat.layout().entries(), takes);
  });
  if (!communicator) return false;
  communicator->all_reduce(flat, reduction, abort_check());
  finish_exchange();
  return true;
}

bool Collective::run_queued(const Device* device, const std::function<void()>& body) {
  const std::string call = "run_queued";
  send_offers(call);
  collect_offers(call);
  const auto communicator = agree_on_nccl([&](const Device& own) { return &own == device; });
  if (!communicator) return false;
  ExchangeQueue queue(mesh_, members_, name_, communicator);
  body();
  queue.wait();
  finish_exchange();
  return true;
}

nccl::Communicator::AbortCheck Collective::abort_check() {
  return [this, start = Clock::now()] {
    mesh_.check_failure(members_, name_);
    if (Clock::now() - start < mesh_.timeout()) return;
    throw TimeoutError("NCCL did not finish within ", format_duration(mesh_.timeout()));
  };
}

void Collective::drop_nccl(std::string_view why) {
  if (!mesh_.nccl()) return;
  mesh_.set_nccl(nullptr, text("no NCCL (aborted after: ", why, ")"));
  warn(text("rank ", mesh_.rank(), " goes on with ", mesh_.nccl_route()));
}

}  // namespace towline
