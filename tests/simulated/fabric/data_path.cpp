#include "simulated/fabric/data_path.hpp"

#include <algorithm>
#include <span>

#include "simulated/fabric/carrier.hpp"

namespace towline::test::fabric {
namespace {

ModelQueue& queue_of(ibv_cq* queue) { return *static_cast<ModelQueue*>(queue); }

int arm(ibv_cq* queue, int /*solicited_only*/) {
  const std::scoped_lock lock(queue_of(queue).entries_mutex);
  queue_of(queue).is_armed = true;
  return 0;
}

/// Removes up to `most` entries, and calls `taken` with each.
template <class Taken>
int take_entries(ModelQueue& queue, int most, ibv_wc* found, Taken taken) {
  const std::scoped_lock lock(queue.entries_mutex);
  int count = 0;
  for (; count < most && !queue.entries.empty(); queue.entries.pop_front()) {
    found[count++] = queue.entries.front().completion;
    taken(queue.entries.front());
  }
  return count;
}

int post_null(ibv_qp* pair, ibv_send_wr* chain, ibv_send_wr** refused) {
  for (; chain != nullptr; chain = chain->next) {
    if ((chain->send_flags & IBV_SEND_SIGNALED) == 0) continue;
    ModelQueue::Entry entry{};
    entry.completion.wr_id = chain->wr_id;
    entry.completion.qp_num = pair->qp_num;
    if (!queue_of(pair->send_cq).push(entry)) return *refused = chain, ENOMEM;
  }
  return 0;
}

int poll_null(ibv_cq* queue, int most, ibv_wc* found) {
  return take_entries(queue_of(queue), most, found, [](const ModelQueue::Entry& /*entry*/) {});
}

/// Returns why a device would refuse the request at once, or null.
const char* find_refusal(const ModelPair& pair, const ibv_send_wr& work) {
  if (pair.state != IBV_QPS_RTS && pair.state != IBV_QPS_ERR) return "it is not ready to send";
  if (pair.posted - pair.freed >= pair.limits.max_send_wr) return "its send queue is full";
  if (work.num_sge < 0 || static_cast<uint32_t>(work.num_sge) > pair.limits.max_send_sge) {
    return "the gather list is too long";
  }
  const bool is_rdma = work.opcode == IBV_WR_RDMA_READ || work.opcode == IBV_WR_RDMA_WRITE;
  return is_rdma && (work.send_flags & IBV_SEND_INLINE) == 0 ? nullptr : "that is not modelled";
}

bool may_run_far_from(const Port& port) {
  cpu_set_t allowed;
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_AND(&allowed, &allowed, &port.host->processors.at(1 - port.table.place.socket()));
  return CPU_COUNT(&allowed) > 0;
}

int post_modelled(ibv_qp* handle, ibv_send_wr* chain, ibv_send_wr** refused) {
  auto& pair = *static_cast<ModelPair*>(handle);
  const bool is_from_afar = may_run_far_from(port_of(pair.context));
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  for (; chain != nullptr; chain = chain->next) {
    if (const char* reason = find_refusal(pair, *chain)) {
      model.misuse("a request was posted to queue pair ", pair.qp_num, ", but ", reason);
      *refused = chain;
      break;
    }
    Request request{*chain,
                    {chain->sg_list, chain->sg_list + chain->num_sge},
                    0,
                    std::this_thread::get_id(),
                    is_from_afar};
    for (const ibv_sge& entry : request.entries) request.size += entry.length;
    pair.requests.push_back(std::move(request));
    ++pair.posted;
  }
  pair.state == IBV_QPS_ERR ? flush(model, pair) : Carrier::get().launch(pair);
  return chain == nullptr ? 0 : EINVAL;
}

int poll_modelled(ibv_cq* queue, int most, ibv_wc* found) {
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  // As on Soft-RoCE, the entries of a queue pair stay in the queue after it is destroyed.
  return take_entries(queue_of(queue), most, found, [&](const ModelQueue::Entry& entry) {
    const auto pair = model.pairs.find(entry.completion.qp_num);
    if (pair != model.pairs.end()) pair->second->freed = entry.frees;
  });
}

}  // namespace

bool ModelQueue::push(const Entry& entry) {
  const std::scoped_lock lock(entries_mutex);
  if (std::ssize(entries) >= cqe) return false;
  entries.push_back(entry);
  if (std::exchange(is_armed, false) && channel != nullptr) {
    static_cast<ModelChannel*>(channel)->events.push(this);
  }
  return true;
}

void install_null_data_path(ibv_context_ops& operations) {
  operations.post_send = post_null;
  operations.poll_cq = poll_null;
  operations.req_notify_cq = arm;
}

void install_modelled_data_path(ibv_context_ops& operations) {
  operations.post_send = post_modelled;
  operations.poll_cq = poll_modelled;
  operations.req_notify_cq = arm;
}

void complete(Model& model, ModelPair& pair, ibv_wc_status status) {
  const ibv_send_wr work = pair.requests.front().work;
  pair.requests.pop_front();
  ModelQueue::Entry entry{{}, ++pair.completed};
  const bool is_signalled = pair.signals_all || (work.send_flags & IBV_SEND_SIGNALED) != 0;
  if (status == IBV_WC_SUCCESS && !is_signalled) return;
  entry.completion.wr_id = work.wr_id;
  entry.completion.status = status;
  entry.completion.qp_num = pair.qp_num;
  if (status == IBV_WC_SUCCESS) {
    entry.completion.opcode =
        work.opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE;
  }
  if (!queue_of(pair.send_cq).push(entry)) {
    model.misuse("a completion queue of ", pair.send_cq->cqe, " entries overran");
  }
}

void flush(Model& model, ModelPair& pair) {
  pair.state = pair.record->attributes.qp_state = IBV_QPS_ERR;
  while (!pair.requests.empty()) complete(model, pair, IBV_WC_WR_FLUSH_ERR);
}

}  // namespace towline::test::fabric
