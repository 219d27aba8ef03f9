// These are the verbs that make, connect and destroy queue pairs and completion queues.

#include <algorithm>

#include "simulated/fabric/data_path.hpp"
#include "simulated/fabric/paths.hpp"

namespace towline::test::fabric {
namespace {

/// Returns exactly the attributes that a move of an RC queue pair requires, or -1 for a move that
/// is not allowed.
int required_attributes(ibv_qp_state from, ibv_qp_state to) {
  if (to == IBV_QPS_ERR) return IBV_QP_STATE;
  if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) {
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  }
  if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) {
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  }
  if (from == IBV_QPS_RTR && to == IBV_QPS_RTS) {
    return IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
           IBV_QP_MAX_QP_RD_ATOMIC;
  }
  return -1;
}

int optional_attributes(ibv_qp_state to) {
  if (to == IBV_QPS_RTR) return IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
  return to == IBV_QPS_RTS ? IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER : 0;
}

/// Returns `stored` with those of `given`'s attributes that `mask` names.
ibv_qp_attr merge_attributes(ibv_qp_attr stored, const ibv_qp_attr& given, int mask) {
  const auto take = [&](int bit, auto field) {
    if ((mask & bit) != 0) stored.*field = given.*field;
  };
  take(IBV_QP_STATE, &ibv_qp_attr::qp_state);
  take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
  take(IBV_QP_PORT, &ibv_qp_attr::port_num);
  take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  return stored;
}

bool are_in_range(const ibv_qp_attr& attributes, const Port& port) {
  return attributes.port_num == 1 && attributes.pkey_index < port.table.partitions.size() &&
         attributes.ah_attr.sl < 16 && attributes.timeout < 32 && attributes.retry_cnt < 8 &&
         std::max(attributes.max_rd_atomic, attributes.max_dest_rd_atomic) <= kMostReadsInFlight;
}

/// Finds the next hop of a RoCE address, as the kernel does. Returns an `errno` value.
int resolve(std::unique_lock<std::mutex>& lock, ModelPair& pair, const ibv_ah_attr& address) {
  Model& model = Model::get();
  const Port& port = port_of(pair.context);
  const auto source = port.gids.find(address.grh.sgid_index);
  if (address.is_global == 0 || source == port.gids.end()) return EINVAL;
  if (!port.table.is_up) return ENETUNREACH;
  pair.record->source_gid = source->second.gid;
  ++model.blocked_resolutions;
  const Clock::time_point start = Clock::now();
  const auto deadline = [&] { return start + model.settings.resolution_timeout; };
  const auto is_answered = [&] { return find_destination(model, port, address) != nullptr; };
  while (!is_answered() && Clock::now() < deadline()) model.changed.wait_until(lock, deadline());
  --model.blocked_resolutions;
  return is_answered() ? 0 : ETIMEDOUT;
}

/// A real bond hashes the numbers of the two queue pairs. This hashes how many have joined the same
/// two ports before, so that the result does not depend on how threads interleave.
uint64_t hash_connection(Port& source, const Port* destination) {
  uint64_t hash = uint64_t{++source.pairs_connected[destination]} << 32 | source.id.index;
  for (int round = 0; round < 2; ++round) hash = (hash ^ hash >> 31) * 0x9e3779b97f4a7c15;
  return hash;
}

/// Counts an object in or out of its context and its host.
void count_object(ibv_context* context, int ObjectCounts::* kind, int change) {
  static_cast<ModelContext*>(context)->users += change;
  port_of(context).host->counts.*kind += change;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  auto channel = std::make_unique<ModelChannel>();
  channel->context = context;
  channel->fd = channel->events.descriptor();
  if (channel->fd < 0) return errno = EMFILE, nullptr;
  const std::scoped_lock lock(Model::get().mutex);
  count_object(context, &ObjectCounts::channels, 1);
  return channel.release();
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  if (channel->refcnt > 0) return model.misuse("a completion channel was destroyed in use"), EBUSY;
  count_object(channel->context, &ObjectCounts::channels, -1);
  delete static_cast<ModelChannel*>(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int size, void* owner, ibv_comp_channel* channel,
                      int vector) {
  if (size < 1 || size > kMostCompletions || vector < 0 || vector >= context->num_comp_vectors ||
      (channel != nullptr && channel->context != context)) {
    return errno = EINVAL, nullptr;
  }
  auto* queue = new ModelQueue{};
  queue->context = context;
  queue->channel = channel;
  queue->cq_context = owner;
  queue->cqe = size;
  const std::scoped_lock lock(Model::get().mutex);
  if (channel != nullptr) ++channel->refcnt;
  count_object(context, &ObjectCounts::completion_queues, 1);
  return queue;
}

int ibv_destroy_cq(ibv_cq* handle) {
  auto* queue = static_cast<ModelQueue*>(handle);
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  if (queue->users > 0) return model.misuse("a completion queue was destroyed in use"), EBUSY;
  if (queue->unacknowledged != 0) model.misuse("a completion event was never acknowledged");
  if (auto* channel = static_cast<ModelChannel*>(queue->channel)) {
    channel->events.erase(queue);
    --channel->refcnt;
  }
  count_object(queue->context, &ObjectCounts::completion_queues, -1);
  delete queue;
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** owner) {
  const auto event = static_cast<ModelChannel*>(channel)->events.pop();
  if (!event) return no_event(channel->fd);
  *queue = *event;
  *owner = (*queue)->cq_context;
  ++static_cast<ModelQueue*>(*queue)->unacknowledged;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* queue, unsigned count) {
  static_cast<ModelQueue*>(queue)->unacknowledged -= static_cast<int>(count);
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  if (shape->qp_type != IBV_QPT_RC || shape->cap.max_send_wr > kMostRequests ||
      shape->cap.max_send_sge > kMostGatherEntries || shape->send_cq == nullptr ||
      shape->recv_cq == nullptr || shape->send_cq->context != domain->context) {
    return errno = EINVAL, nullptr;
  }
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  QueuePairRecord* record = model.registry->queue_pairs.claim();
  if (record == nullptr) return errno = ENOMEM, nullptr;
  record->process = ::getpid();
  record->port = port_of(domain->context).id;
  record->domain = domain->handle;
  record->attributes = {};
  auto* pair = new ModelPair{};
  pair->context = domain->context;
  pair->qp_context = shape->qp_context;
  pair->pd = domain;
  pair->send_cq = shape->send_cq;
  pair->recv_cq = shape->recv_cq;
  pair->qp_num = record->number;
  pair->qp_type = IBV_QPT_RC;
  pair->record = record;
  pair->limits = shape->cap;
  pair->signals_all = shape->sq_sig_all != 0;
  for (ibv_cq* queue : {pair->send_cq, pair->recv_cq}) ++static_cast<ModelQueue*>(queue)->users;
  ++static_cast<ModelDomain*>(domain)->users;
  count_object(pair->context, &ObjectCounts::queue_pairs, 1);
  return model.pairs[pair->qp_num] = pair;
}

int ibv_modify_qp(ibv_qp* handle, ibv_qp_attr* given, int mask) {
  auto& pair = *static_cast<ModelPair*>(handle);
  Port& port = port_of(pair.context);
  Model& model = Model::get();
  std::unique_lock lock(model.mutex);
  const ibv_qp_attr merged = merge_attributes(pair.record->attributes, *given, mask);
  const ibv_qp_state state = merged.qp_state;
  if ((mask & ~optional_attributes(state)) != required_attributes(pair.state, state) ||
      (state != IBV_QPS_ERR && !are_in_range(merged, port))) {
    model.misuse("queue pair ", pair.qp_num, " cannot go from state ", pair.state, " to ", state,
                 " with these attributes");
    return EINVAL;
  }
  if (state == IBV_QPS_RTR) {
    model.add_joined_hosts();
    if (const int reason = port.table.is_ethernet ? resolve(lock, pair, merged.ah_attr) : 0) {
      return reason;
    }
    pair.hash = hash_connection(port, find_destination(model, port, merged.ah_attr));
  }
  pair.record->attributes = merged;
  pair.state = state;
  if (state == IBV_QPS_ERR) flush(model, pair);
  model.changed.notify_all();
  return 0;
}

int ibv_destroy_qp(ibv_qp* handle) {
  const std::unique_ptr<ModelPair> pair(static_cast<ModelPair*>(handle));
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  model.pairs.erase(pair->qp_num);
  pair->record->number = 0;
  for (ibv_cq* queue : {pair->send_cq, pair->recv_cq}) --static_cast<ModelQueue*>(queue)->users;
  --static_cast<ModelDomain*>(pair->pd)->users;
  count_object(pair->context, &ObjectCounts::queue_pairs, -1);
  return 0;
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
      return "transport retry counter exceeded";
    case IBV_WC_REM_ACCESS_ERR:
      return "remote access error";
    case IBV_WC_LOC_PROT_ERR:
      return "local protection error";
    case IBV_WC_WR_FLUSH_ERR:
      return "the request was flushed";
    default:
      return status == IBV_WC_SUCCESS ? "success" : "remote error";
  }
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace towline::test::fabric
