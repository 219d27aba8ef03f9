#include "simulated/fabric/carrier.hpp"

#include <pthread.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>

#include "simulated/fabric/data_path.hpp"
#include "simulated/fabric/idleness.hpp"
#include "simulated/fabric/paths.hpp"

namespace towline::test::fabric {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double kRoundTrip = 4e-6;
/// The clock advances in steps of at least this, so posters see each completion up to that late.
constexpr double kShortestStep = 20e-6;
/// A request of up to this size is taken for a probe or a flush.
constexpr uint64_t kFewBytes = 64;

Duration patience_of(const ibv_qp_attr& attributes) {
  if (attributes.timeout == 0) return kLongestWait;
  return std::chrono::nanoseconds(4096LL << attributes.timeout) * (attributes.retry_cnt + 1);
}

/// Returns where a NIC finds these bytes, or null if the key does not allow that access to them.
std::byte* translate(Registry& registry, uint32_t key, uint32_t domain, uint64_t address,
                     uint64_t size, unsigned access) {
  const RegionRecord* region = registry.regions.find(key);
  if (region == nullptr || region->domain != domain || (region->access & access) != access ||
      address < region->address || size > region->size ||
      address - region->address > region->size - size) {
    return nullptr;
  }
  return region->bytes + (address - region->address);
}

bool copy(iovec local, iovec remote, int process, bool reads) {
  if (process != ::getpid()) {
    const auto call = reads ? ::process_vm_readv : ::process_vm_writev;
    return call(process, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(local.iov_len);
  }
  std::memmove((reads ? local : remote).iov_base, (reads ? remote : local).iov_base, local.iov_len);
  return true;
}

FlowEnd describe_end(Model& model, const QueuePairRecord& record, int gpu) {
  const PortTable& port = model.port(record.port).table;
  const ibv_ah_attr& address = record.attributes.ah_attr;
  return {port.name,
          gpu,
          address.is_global != 0 ? address.grh.traffic_class : 0,
          address.sl,
          address.grh.sgid_index,
          port.partitions.at(record.attributes.pkey_index)};
}

}  // namespace

Carrier& Carrier::get() {
  static Carrier* const kCarrier = [] {
    auto* made = new Carrier;
    std::thread(&Carrier::run, made).detach();
    return made;
  }();
  return *kCarrier;
}

double Carrier::now() {
  const Clock::time_point before = std::exchange(read_at_, Clock::now());
  const double slowdown = model_.settings.slowdown;
  return slowdown > 0 ? now_ += Seconds(read_at_ - before).count() / slowdown : now_;
}

int Carrier::gpu_of(uint32_t key) const {
  const RegionRecord* region = model_.registry->regions.find(key);
  return region != nullptr ? region->gpu : -1;
}

const QueuePairRecord* Carrier::find_open_path(const ModelPair& pair) {
  const QueuePairRecord* target = find_responder(model_, *pair.record);
  const bool is_open = target != nullptr && port_of(pair.context).path == PathState::kOpen &&
                       model_.port(target->port).path == PathState::kOpen;
  return is_open ? target : nullptr;
}

void Carrier::launch(ModelPair& pair) {
  model_.changed.notify_all();
  const QueuePairRecord* target = find_open_path(pair);
  if (target == nullptr) return;
  const double start = now();
  const auto is_launched = [](const Request& request) { return request.due.has_value(); };
  for (auto request = std::ranges::partition_point(pair.requests, is_launched);
       request != pair.requests.end(); ++request) {
    const uint64_t size = request->size;
    if (size > kFewBytes && !first_request_) first_request_ = start;
    // A key of another host may name a GPU that this host lacks. The request then fails when due.
    const auto end_at = [&](Port& port, uint32_t key) {
      const int gpu = gpu_of(key);
      return RequestEnd{port, gpu < std::ssize(port.host->table.gpus) ? gpu : -1};
    };
    const RequestEnd local = end_at(port_of(pair.context), size > 0 ? request->entries[0].lkey : 0);
    const RequestEnd remote = end_at(model_.port(target->port), request->work.wr.rdma.rkey);
    request->due =
        kRoundTrip + (request->work.opcode == IBV_WR_RDMA_READ
                          ? std::max(reserve(pair.reads, kQueuePairReadRate, size, start),
                                     reserve_path(remote, local, pair.hash, size, start))
                          : reserve_path(local, remote, pair.hash, size, start));
  }
}

ibv_wc_status Carrier::deliver(const ModelPair& pair, const QueuePairRecord& target) {
  const Request& request = pair.requests.front();
  const ibv_qp_attr& ours = pair.record->attributes;
  const bool reads = request.work.opcode == IBV_WR_RDMA_READ;
  const unsigned right = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  if (ours.path_mtu != target.attributes.path_mtu ||
      (reads && ours.max_rd_atomic > target.attributes.max_dest_rd_atomic)) {
    model_.misuse("the ends of queue pair ", pair.qp_num, " differ in MTU or in reads in flight");
    return IBV_WC_REM_INV_REQ_ERR;
  }
  if ((target.attributes.qp_access_flags & right) == 0) return IBV_WC_REM_ACCESS_ERR;
  if (request.size == 0) return IBV_WC_SUCCESS;
  const auto& [address, key] = request.work.wr.rdma;
  std::byte* remote = translate(*model_.registry, key, target.domain, address, request.size, right);
  if (remote == nullptr) return IBV_WC_REM_ACCESS_ERR;
  for (const ibv_sge& entry : request.entries) {
    std::byte* local = translate(*model_.registry, entry.lkey, pair.record->domain, entry.addr,
                                 entry.length, reads ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (local == nullptr || entry.length == 0) {
      model_.misuse("a request of queue pair ", pair.qp_num, " has a bad local key or range");
      return IBV_WC_LOC_PROT_ERR;
    }
    if ((model_.settings.moves_bytes || request.size <= kFewBytes) &&
        !copy({local, entry.length}, {remote, entry.length}, target.process, reads)) {
      return IBV_WC_REM_OP_ERR;
    }
    remote += entry.length;
  }
  if (request.size > kFewBytes) count(pair, target);
  return IBV_WC_SUCCESS;
}

void Carrier::count(const ModelPair& pair, const QueuePairRecord& target) {
  const Request& request = pair.requests.front();
  const RequestEnd local{port_of(pair.context), gpu_of(request.entries[0].lkey)};
  const RequestEnd remote{model_.port(target.port), gpu_of(request.work.wr.rdma.rkey)};
  Flow& flow = flows_[{pair.qp_num, request.work.opcode, local.gpu, remote.gpu}];
  if (flow.requests++ == 0) {
    flow.local = describe_end(model_, *pair.record, local.gpu);
    flow.remote = describe_end(model_, target, remote.gpu);
    flow.queue_pair = pair.qp_num;
    flow.patience = patience_of(pair.record->attributes);
    flow.crosses_rail = local.port.table.rail != remote.port.table.rail;
    flow.crosses_switch = local.crosses_switch() || remote.crosses_switch();
    flow.crosses_socket = local.crosses_socket() || remote.crosses_socket();
  }
  flow.bytes += request.size;
  flow.gather_entries += request.entries.size();
  flow.poster = request.poster;
  flow.posted_from_afar += request.is_from_afar ? 1 : 0;
  model_.carried += request.size;
  last_completion_ = now_;
}

void Carrier::advance(ModelPair& pair, Outlook& outlook) {
  const auto fail = [&](ibv_wc_status status) {
    complete(model_, pair, status);
    flush(model_, pair);
  };
  const QueuePairRecord* target = find_open_path(pair);
  if (target != nullptr || find_responder(model_, *pair.record) != nullptr)
    pair.lost_since.reset();
  else if (!pair.lost_since)
    pair.lost_since = Clock::now();
  if (target == nullptr) {
    for (Request& request : pair.requests) request.due.reset();
    if (!pair.lost_since) return;
    const Clock::time_point give_up = *pair.lost_since + patience_of(pair.record->attributes);
    if (Clock::now() >= give_up) return fail(IBV_WC_RETRY_EXC_ERR);
    outlook.give_up = std::min(outlook.give_up.value_or(give_up), give_up);
    return;
  }
  if (!pair.requests.back().due) launch(pair);
  while (!pair.requests.empty()) {
    if (const double due = pair.requests.front().due.value_or(now_); due > now_) {
      outlook.completion = std::min(outlook.completion.value_or(due), due);
      return;
    }
    if (const ibv_wc_status status = deliver(pair, *target); status != IBV_WC_SUCCESS) {
      return fail(status);
    }
    complete(model_, pair, IBV_WC_SUCCESS);
  }
}

Carrier::Outlook Carrier::advance() {
  Outlook outlook;
  now();
  for (const auto& [number, pair] : model_.pairs) {
    if (!pair->requests.empty()) advance(*pair, outlook);
  }
  return outlook;
}

void Carrier::run() {
  ::pthread_setname_np(::pthread_self(), "fabric");
  // The poster that started this thread may have been bound to one socket.
  cpu_set_t allowed;
  ::sched_getaffinity(::getpid(), sizeof allowed, &allowed);
  ::sched_setaffinity(0, sizeof allowed, &allowed);
  std::unique_lock lock(model_.mutex);
  bool others_are_idle = false;
  while (true) {
    const Outlook outlook = advance();
    const bool may_step = std::exchange(others_are_idle, false);
    auto& actions = model_.settings.actions;
    if (!actions.empty() && actions.begin()->first <= model_.carried) {
      const auto action = actions.extract(actions.begin());
      lock.unlock();
      action.mapped()();
      lock.lock();
    } else if (!outlook.completion) {
      model_.changed.wait_until(lock, outlook.give_up.value_or(Clock::now() + kLongestWait));
    } else if (const double slowdown = model_.settings.slowdown; slowdown > 0) {
      model_.changed.wait_for(lock, Seconds((*outlook.completion - now_) * slowdown));
    } else if (may_step) {
      now_ = std::max(*outlook.completion, now_ + kShortestStep);
    } else {
      lock.unlock();
      wait_for_other_threads_to_sleep();
      lock.lock();
      others_are_idle = true;
    }
  }
}

Traffic Carrier::take_traffic() {
  Traffic traffic{{}, last_completion_ - first_request_.value_or(last_completion_)};
  for (auto& [key, flow] : flows_) traffic.flows.push_back(std::move(flow));
  flows_.clear();
  first_request_.reset();
  return traffic;
}

Traffic take_traffic() {
  const std::scoped_lock lock(Model::get().mutex);
  return Carrier::get().take_traffic();
}

}  // namespace towline::test::fabric
