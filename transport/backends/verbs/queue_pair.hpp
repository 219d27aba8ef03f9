#pragma once

#include <towline/common/error.hpp>
#include <towline/transport/backends/verbs/device.hpp>
#include <towline/transport/backends/verbs/wire.hpp>

namespace towline::verbs {

enum class QueuePairRole : uint8_t {
  kInitiator,  ///< The queue pair posts reads and writes, and accepts none.
  kTarget,     ///< The queue pair accepts reads and writes, and posts none.
};

/// A reliable-connected queue pair. Once it is destroyed, the NIC touches no memory on its behalf.
///
/// One thread at a time may use it. `dial_rail` connects an initiator's pairs on a setup thread,
/// and each then goes to a `SendQueue` on the port's posting thread. `Backend::accept` connects a
/// target's.
class QueuePair {
 public:
  /// `port` is the device's present state, and must have `partition`.
  QueuePair(std::shared_ptr<VerbsDevice> device, const PortState& port, uint16_t partition,
            QueuePairRole role, std::shared_ptr<ibv_cq> completions);

  /// Returns the address that the other side passes to `connect`.
  QueuePairAddress address() const { return {pair_->qp_num, first_psn_}; }
  /// Connects the pair. A request then fails after about `ack_timeout` without an acknowledgement.
  /// On RoCE this can block for a second while the kernel looks for the remote address.
  void connect(const PortState& local, const PortState& remote, QueuePairAddress address,
               Duration ack_timeout);

  /// Posts a chain of work requests. After a failure some of them may be posted, so the pair must
  /// be destroyed.
  Status post(ibv_send_wr* chain);

 private:
  void modify(ibv_qp_attr& attributes, int mask, std::string_view action);

  std::shared_ptr<VerbsDevice> device_;
  uint32_t first_psn_;
  std::shared_ptr<ibv_cq> completions_;
  VerbsHandle<ibv_qp> pair_;
};

/// The queue pairs at one end of a rail, with the urgent one first.
using QueuePairs = std::vector<std::unique_ptr<QueuePair>>;

/// Describes one end of a rail for the other side.
RailEnd describe_end(const PortState& port, const QueuePairs& pairs);
/// Connects each pair to its partner at `remote`.
void connect_pairs(const QueuePairs& pairs, const PortState& local, const RailEnd& remote,
                   Duration ack_timeout);

}  // namespace towline::verbs
