#include <fcntl.h>

#include <towline/common/log.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/client/hand_over.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/storage/memory/sealed_file.hpp>

namespace towline::pooling {
namespace {

void hand_over(const Peer& node, ContentId content, uint64_t size, const Plan& plan,
               const Memory& from) {
  const Descriptor sealed =
      fill_and_seal(size, *from.sole_device(), [&](const std::shared_ptr<Allocation>& bytes) {
        heed_interrupts();
        await(mark_current_streams(from));
        copy_now(plan, from, Memory(bytes));
      });
  const DescriptorOffer offer(
      1, [&](uint64_t /*index*/) { return Descriptor(::fcntl(sealed.get(), F_DUPFD_CLOEXEC, 0)); });
  kNodeApi.call(node, AdoptShareRequest{content, offer.ticket()});
}

}  // namespace

std::set<uint32_t> hand_over_shares(PeerCache& peers, const ExtentMap& extent_map, const Plan& plan,
                                    const Memory& from, const PublishOptions& options) {
  if (from.sole_device() == nullptr || options.checksum || !peers.agent().options().allows_ipc()) {
    return {};
  }
  const VersionRecord& record = extent_map.record();
  for (const VersionRecord::Share& share : record.shares) peers.dial(share.address);
  std::set<uint32_t> handed_over;
  for (const auto& [index, plans] : plans_by_share(extent_map, plan, false)) {
    const VersionRecord::Share& share = record.shares[index];
    const uint64_t size = share_size(record, share.arc);
    const Peer node = peers.connect(share.address);
    // Pinning new memory for less than a chunk costs more than the ring's copy.
    if (size < kChunkBytes || node.backend() != "shm") continue;
    const Plan& whole = plans.front();
    const Status outcome =
        attempt_unless_interrupted([&] { hand_over(node, record.content, size, whole, from); });
    if (outcome.ok()) {
      handed_over.insert(index);
      if (!options.progress) continue;
      options.progress->total += whole.nbytes();
      options.progress->done += whole.nbytes();
    } else if (static std::atomic_flag warned;
               outcome.code() != Code::kNotFound && node.connected() && !warned.test_and_set()) {
      warn(outcome.within("publishing to ", node.address(), " through a pinned ring").message());
    }
  }
  return handed_over;
}

}  // namespace towline::pooling
