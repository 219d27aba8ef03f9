#include <algorithm>
#include <cmath>

#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backends/verbs/queue_pair.hpp>

namespace towline::verbs {
namespace {

// The field holds up to 7, but Soft-RoCE takes that to mean for ever.
constexpr uint8_t kRetries = 6;

/// The device waits 4.096 us times two to this power before each retry. The largest exponent makes
/// that over two hours.
uint8_t timeout_exponent(Duration ack_timeout) {
  constexpr double kUnit = 4.096e-6;
  const double exponent = std::log2(to_seconds(ack_timeout) / (kRetries + 1) / kUnit);
  return static_cast<uint8_t>(std::clamp(std::round(exponent), 8.0, 31.0));
}

}  // namespace

QueuePair::QueuePair(std::shared_ptr<VerbsDevice> device, const PortState& port, uint16_t partition,
                     QueuePairRole role, std::shared_ptr<ibv_cq> completions)
    : device_(std::move(device)),
      first_psn_(random_value<uint32_t>() & 0xffffffU),
      completions_(std::move(completions)) {
  // A table can list a partition twice, and the other side may be only a limited member.
  auto row = std::ranges::find(port.partitions, partition | 0x8000U, &PartitionKey::key);
  if (row == port.partitions.end())
    row = std::ranges::find(port.partitions, partition, &PartitionKey::key);
  if (row == port.partitions.end()) {
    throw ResourceError(port.describe(), " is not in the partition ",
                        spell_partition_key(partition));
  }
  const bool posts = role == QueuePairRole::kInitiator;
  ibv_qp_init_attr shape{};
  shape.send_cq = shape.recv_cq = completions_.get();
  shape.qp_type = IBV_QPT_RC;
  shape.cap = {posts ? device_->queue_depth() : 1, 1, posts ? device_->max_segments() : 1, 1, 0};
  pair_.reset(ibv().create_qp(device_->domain(), &shape));
  if (!pair_) device_->fail("make a queue pair", errno);

  ibv_qp_attr initial{};
  initial.qp_state = IBV_QPS_INIT;
  initial.port_num = port.number;
  initial.pkey_index = row->index;
  if (!posts) initial.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  modify(initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "set up a queue pair");
}

void QueuePair::modify(ibv_qp_attr& attributes, int mask, std::string_view action) {
  if (const int reason = ibv().modify_qp(pair_.get(), &attributes, mask | IBV_QP_STATE)) {
    device_->fail(action, reason);
  }
}

void QueuePair::connect(const PortState& local, const PortState& remote, QueuePairAddress address,
                        Duration ack_timeout) {
  ibv_qp_attr receive{};
  receive.qp_state = IBV_QPS_RTR;
  receive.path_mtu = static_cast<ibv_mtu>(std::max<int>(std::min(remote.mtu, local.mtu), 1));
  receive.dest_qp_num = address.qp_number;
  receive.rq_psn = address.first_psn;
  receive.max_dest_rd_atomic = local.max_reads;
  receive.min_rnr_timer = 12;
  receive.ah_attr.port_num = local.number;
  receive.ah_attr.dlid = remote.lid;
  receive.ah_attr.sl = local.service_level;
  if (local.needs_global_route || remote.needs_global_route) {
    receive.ah_attr.is_global = 1;
    std::ranges::copy(remote.gid.address, receive.ah_attr.grh.dgid.raw);
    receive.ah_attr.grh.sgid_index = static_cast<uint8_t>(local.gid.index);
    receive.ah_attr.grh.hop_limit = 255;
    receive.ah_attr.grh.traffic_class = local.traffic_class;
  }
  modify(receive,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         text("find a route to the peer from ", local.gid.describe()));

  ibv_qp_attr send{};
  send.qp_state = IBV_QPS_RTS;
  send.timeout = timeout_exponent(ack_timeout);
  send.retry_cnt = kRetries;
  send.rnr_retry = 0;  // Nothing is ever sent that needs a receive.
  send.sq_psn = first_psn_;
  send.max_rd_atomic = static_cast<uint8_t>(
      std::max(std::min<int>(device_->limits().max_qp_init_rd_atom, remote.max_reads), 1));
  modify(send,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
         "connect a queue pair");
}

Status QueuePair::post(ibv_send_wr* chain) {
  ibv_send_wr* refused = nullptr;
  const int reason = ibv_post_send(pair_.get(), chain, &refused);
  if (reason == 0) return {};
  return {Code::kConnection, text("cannot post a work request: ", errno_text(reason))};
}

RailEnd describe_end(const PortState& port, const QueuePairs& pairs) {
  RailEnd end{{port}, {}};
  for (const auto& pair : pairs) end.pairs.push_back(pair->address());
  return end;
}

void connect_pairs(const QueuePairs& pairs, const PortState& local, const RailEnd& remote,
                   Duration ack_timeout) {
  if (remote.pairs.size() != pairs.size()) {
    throw FormatError("the two ends of a rail have different numbers of queue pairs");
  }
  for (size_t index = 0; index < pairs.size(); ++index) {
    pairs[index]->connect(local, remote.port.value, remote.pairs[index], ack_timeout);
  }
}

}  // namespace towline::verbs
