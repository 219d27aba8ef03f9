#include <fcntl.h>

#include <algorithm>
#include <cmath>

#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backends/verbs/queue_pair.hpp>

namespace towline::verbs {
namespace {

constexpr int kDepth = 512;
// The field holds up to 7, but Soft-RoCE takes that to mean for ever.
constexpr uint8_t kRetries = 6;

/// The device waits 4.096 us times two to this power before each retry.
uint8_t timeout_exponent(Duration ack_timeout) {
  constexpr double kUnit = 4.096e-6;
  const double exponent = std::log2(to_seconds(ack_timeout) / (kRetries + 1) / kUnit);
  return static_cast<uint8_t>(std::clamp(exponent, 8.0, 18.0));
}

uint8_t at_most_255(int count) { return static_cast<uint8_t>(std::clamp(count, 1, 255)); }

Status failure(std::string_view what, int reason) {
  return {Code::kConnection, text("cannot ", what, ": ", errno_text(reason))};
}

}  // namespace

QueuePair::QueuePair(std::shared_ptr<VerbsDevice> device, QueuePairRole role)
    : device_(std::move(device)),
      depth_(role == QueuePairRole::kTarget
                 ? 1
                 : std::min({kDepth, device_->limits().max_qp_wr, device_->limits().max_cqe})),
      first_psn_(random_value<uint32_t>() & 0xffffffU) {
  if (role == QueuePairRole::kInitiator) {
    channel_.reset(ibv().create_comp_channel(device_->context()));
    if (!channel_) device_->fail("make a completion channel", errno);
    ::fcntl(channel_->fd, F_SETFL, ::fcntl(channel_->fd, F_GETFL) | O_NONBLOCK);
  }
  // The completion queue is as deep as the send queue, since an error flushes every request,
  // whether it is signalled or not.
  completions_.reset(
      ibv().create_cq(device_->context(), static_cast<int>(depth_), nullptr, channel_.get(), 0));
  if (!completions_) device_->fail("make a completion queue", errno);

  ibv_qp_init_attr shape{};
  shape.send_cq = shape.recv_cq = completions_.get();
  shape.qp_type = IBV_QPT_RC;
  shape.cap = {static_cast<uint32_t>(depth_), 1, 1, 1, 0};
  pair_.reset(ibv().create_qp(device_->domain(), &shape));
  if (!pair_) device_->fail("make a queue pair", errno);

  ibv_qp_attr initial{};
  initial.qp_state = IBV_QPS_INIT;
  initial.port_num = device_->port_number();
  if (role == QueuePairRole::kTarget) {
    initial.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  }
  modify(initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "set up a queue pair");
  if (role == QueuePairRole::kInitiator) rearm().check();
}

void QueuePair::modify(ibv_qp_attr& attributes, int mask, std::string_view action) {
  if (const int reason = ibv().modify_qp(pair_.get(), &attributes, mask | IBV_QP_STATE)) {
    device_->fail(action, reason);
  }
}

QueuePairAddress QueuePair::address() const {
  const ibv_port_attr& port = device_->port();
  return {device_->gid().address,
          pair_->qp_num,
          first_psn_,
          port.lid,
          static_cast<uint16_t>(port.link_layer == IBV_LINK_LAYER_ETHERNET),
          static_cast<uint16_t>(port.active_mtu),
          at_most_255(device_->limits().max_qp_rd_atom)};
}

void QueuePair::connect(const QueuePairAddress& remote, Duration ack_timeout) {
  const ibv_port_attr& port = device_->port();
  const bool ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  if (ethernet != (remote.ethernet != 0)) {
    throw ResourceError("one side's port is InfiniBand and the other's is RoCE");
  }

  ibv_qp_attr receive{};
  receive.qp_state = IBV_QPS_RTR;
  receive.path_mtu = static_cast<ibv_mtu>(std::clamp<int>(remote.mtu, 1, port.active_mtu));
  receive.dest_qp_num = remote.qp_number;
  receive.rq_psn = remote.first_psn;
  receive.max_dest_rd_atomic = at_most_255(device_->limits().max_qp_rd_atom);
  receive.min_rnr_timer = 12;
  receive.ah_attr.port_num = device_->port_number();
  receive.ah_attr.dlid = remote.lid;
  if (ethernet || (port.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    receive.ah_attr.is_global = 1;
    std::ranges::copy(remote.gid, receive.ah_attr.grh.dgid.raw);
    receive.ah_attr.grh.sgid_index = static_cast<uint8_t>(device_->gid().index);
    receive.ah_attr.grh.hop_limit = 255;
  }
  modify(receive,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         text("find a route to the peer from ", device_->gid().describe()));

  ibv_qp_attr send{};
  send.qp_state = IBV_QPS_RTS;
  send.timeout = timeout_exponent(ack_timeout);
  send.retry_cnt = kRetries;
  send.rnr_retry = 0;  // Nothing is ever sent that needs a receive.
  send.sq_psn = first_psn_;
  send.max_rd_atomic =
      at_most_255(std::min<int>(device_->limits().max_qp_init_rd_atom, remote.max_reads));
  modify(send,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC,
         "connect a queue pair");
}

Status QueuePair::post(ibv_send_wr* chain) {
  ibv_send_wr* refused = nullptr;
  const int reason = ibv_post_send(pair_.get(), chain, &refused);
  return reason == 0 ? Status{} : failure("post a work request", reason);
}

Status QueuePair::poll(size_t& completed) {
  std::array<ibv_wc, 32> found;
  while (true) {
    const int count = ibv_poll_cq(completions_.get(), found.size(), found.data());
    if (count < 0) return failure("poll for completions", EIO);
    for (const ibv_wc& completion : std::span(found.data(), count)) {
      if (completion.status != IBV_WC_SUCCESS) {
        const bool unanswered = completion.status == IBV_WC_RETRY_EXC_ERR;
        return {completion.status == IBV_WC_REM_ACCESS_ERR ? Code::kAccess : Code::kConnection,
                text("RDMA failed on ", device_->describe(), ": ",
                     ibv().wc_status_str(completion.status),
                     unanswered ? " (the peer is gone, or the fabric does not reach it)" : "")};
      }
      ++completed;
    }
    if (count < std::ssize(found)) return {};
  }
}

Descriptor QueuePair::completion_descriptor() const {
  Descriptor copy(::fcntl(channel_->fd, F_DUPFD_CLOEXEC, 0));
  if (!copy) device_->fail("watch a completion channel", errno);
  return copy;
}

Status QueuePair::rearm() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  // An event left unacknowledged would hang the queue's destruction.
  while (ibv().get_cq_event(channel_.get(), &queue, &context) == 0) ibv().ack_cq_events(queue, 1);
  const int reason = ibv_req_notify_cq(completions_.get(), 0);
  return reason == 0 ? Status{} : failure("arm the completion queue", reason);
}

}  // namespace towline::verbs
