#include "simulated/efa.hpp"

#pragma GCC visibility push(default)
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#pragma GCC visibility pop
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <random>

#include "simulated/fabric/dma_buf.hpp"

namespace towline::test {
namespace {

// These come from releases after 1.17, whose headers this may be built against.
constexpr uint64_t kEfaDmaBuf = uint64_t{1} << 40U;
struct EfaDmaBuf {
  int fd;
  uint64_t offset;
  size_t len;
  void* base_addr;
};

constexpr uint64_t kEfaCaps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_WRITE |
                              FI_REMOTE_READ | FI_REMOTE_WRITE | FI_SOURCE | FI_HMEM |
                              FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr int kEfaMrModes = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
using EfaAddress = std::array<uint64_t, 4>;

struct EfaDomain : fid_domain {
  std::string device;
  bool direct = false;
  bool with_gpus = false;
  bool shares_memory = true;
  uint32_t interface = 0;
};

struct EfaRegion : fid_mr {
  const EfaDomain* domain = nullptr;
  uint64_t start = 0;
  uint64_t size = 0;
  uint64_t access = 0;
  std::byte* bytes = nullptr;
};

struct EfaTable : fid_av {
  std::vector<uint64_t> peers;
};

struct EfaRequest {
  bool reads;
  uint64_t target;
  iovec local;
  uint64_t local_key;
  fi_rma_iov remote;
  void* context;
  /// The fabric `efa` moves nothing until the target has polled.
  bool served;
};

struct EfaEndpoint;
struct EfaQueue : fid_cq {
  EfaEndpoint* endpoint = nullptr;
  size_t size = 0;
  std::vector<void*> failed;
};

struct EfaEndpoint : fid_ep {
  const EfaDomain* domain = nullptr;
  EfaQueue* queue = nullptr;
  EfaTable* table = nullptr;
  uint64_t number = 0;
  size_t depth = 0;
  bool has_event_queue = false;
  std::vector<EfaRequest> requests;
};

struct EfaState : EfaControls {
  std::map<uint64_t, EfaEndpoint*> endpoints;
  std::map<uint64_t, EfaRegion*> regions;
  uint64_t last_number = 0;
  std::minstd_rand random;
};

EfaState& efa() {
  static auto* const kState = new EfaState;
  return *kState;
}

std::unique_lock<std::recursive_mutex> hold() { return std::unique_lock(efa().mutex); }

/// Records a fault unless `kept`, and returns `kept`.
bool rule(bool kept, const char* what) {
  if (!kept) efa().model.faults.emplace_back(what);
  return kept;
}

void forget(const void* /*object*/) {}
void forget(EfaRegion* region) { efa().regions.erase(region->key); }
void forget(EfaQueue* queue) { rule(queue->endpoint == nullptr, "a queue outlives its endpoint"); }
void forget(EfaEndpoint* endpoint) {
  efa().endpoints.erase(endpoint->number);
  if (endpoint->queue != nullptr) endpoint->queue->endpoint = nullptr;
}

template <class Object>
Object* object_of(fid_t handle) {
  return static_cast<Object*>(handle->context);
}

int bind_to(fid_t handle, fid_t other, uint64_t /*flags*/) {
  const auto lock = hold();
  auto* endpoint = object_of<EfaEndpoint>(handle);
  if (other->fclass == FI_CLASS_AV) {
    endpoint->table = object_of<EfaTable>(other);
  } else if (other->fclass == FI_CLASS_EQ) {
    endpoint->has_event_queue = true;
  } else {
    endpoint->queue = object_of<EfaQueue>(other);
    endpoint->queue->endpoint = endpoint;
  }
  return 0;
}

int enable(fid_t handle, int /*command*/, void* /*argument*/) {
  const auto lock = hold();
  auto* endpoint = object_of<EfaEndpoint>(handle);
  const auto on_device = std::ranges::count_if(efa().endpoints, [&](const auto& other) {
    return other.second->domain->device == endpoint->domain->device;
  });
  if (static_cast<size_t>(on_device) >= efa().model.most_endpoints) return -FI_ENOMEM;
  rule(endpoint->queue->size >= endpoint->depth, "a completion queue cannot be overrun");
  rule(endpoint->domain->direct || !endpoint->domain->shares_memory,
       "shared memory cannot be fenced");
  rule(endpoint->has_event_queue, "without an event queue, the provider aborts on its own errors");
  endpoint->number = ++efa().last_number;
  efa().endpoints[endpoint->number] = endpoint;
  return 0;
}

template <class Object>
Object* make(size_t kind) {
  static fi_ops operations = [] {
    fi_ops made{};
    made.close = [](fid_t handle) {
      const auto lock = hold();
      const std::unique_ptr<Object> object(object_of<Object>(handle));
      forget(object.get());
      --efa().model.open_objects;
      return 0;
    };
    made.bind = bind_to;
    made.control = enable;
    return made;
  }();
  auto* object = new Object();
  object->fid = {kind, object, &operations};
  const auto lock = hold();
  ++efa().model.open_objects;
  return object;
}

/// Returns the bytes that a key gives on a device, or null if it does not give them.
std::byte* reach(const EfaDomain* domain, uint64_t key, uint64_t start, uint64_t size,
                 uint64_t access) {
  const auto found = efa().regions.find(key);
  if (found == efa().regions.end()) return nullptr;
  const EfaRegion& region = *found->second;
  const bool allowed = region.domain == domain && (region.access & access) != 0 &&
                       start >= region.start && start + size <= region.start + region.size;
  return allowed ? region.bytes + (start - region.start) : nullptr;
}

bool carry_out(const EfaEndpoint& from, const EfaRequest& request) {
  const auto found = efa().endpoints.find(request.target);
  if (found == efa().endpoints.end() || from.domain->device == efa().model.broken_device) {
    return false;
  }
  const EfaEndpoint& to = *found->second;
  const size_t size = request.local.iov_len;
  std::byte* here =
      reach(from.domain, request.local_key, reinterpret_cast<uintptr_t>(request.local.iov_base),
            size, request.reads ? FI_READ : FI_WRITE);
  std::byte* there = reach(to.domain, request.remote.key, request.remote.addr, size,
                           request.reads ? FI_REMOTE_READ : FI_REMOTE_WRITE);
  if (!rule(std::ranges::count(to.table->peers, from.number) > 0, "the target knows the address") ||
      !rule(here != nullptr, "local memory is registered until its request completes") ||
      !rule(there != nullptr, "the key gives these bytes on the target's device")) {
    return false;
  }
  std::memcpy(request.reads ? here : there, request.reads ? there : here, size);
  efa().model.bytes[{from.domain->device, to.domain->device}] += size;
  return true;
}

/// Completes a few requests, in no order.
ssize_t read_queue(fid_cq* handle, void* entries, size_t count) {
  const auto lock = hold();
  ++efa().model.polls;
  EfaQueue& queue = *object_of<EfaQueue>(&handle->fid);
  for (const auto& [number, other] : efa().endpoints) {
    for (EfaRequest& request : other->requests) {
      request.served |= request.target == queue.endpoint->number;
    }
  }
  if (!queue.failed.empty()) return -FI_EAVAIL;
  if (queue.endpoint->domain->device == efa().model.silent_device) return -FI_EAGAIN;
  std::vector<EfaRequest>& requests = queue.endpoint->requests;
  ssize_t done = 0;
  for (size_t tries = efa().random() % (count + 1) % 4; tries > 0 && !requests.empty(); --tries) {
    const auto chosen = requests.begin() + efa().random() % requests.size();
    if (!chosen->served && efa().endpoints.contains(chosen->target)) continue;
    if (carry_out(*queue.endpoint, *chosen)) {
      static_cast<fi_cq_entry*>(entries)[done++].op_context = chosen->context;
    } else {
      queue.failed.push_back(chosen->context);
    }
    requests.erase(chosen);
  }
  return done > 0 ? done : -FI_EAGAIN;
}

template <bool kReads>
ssize_t post(fid_ep* handle, const fi_msg_rma* message, uint64_t flags) {
  const auto lock = hold();
  EfaEndpoint& endpoint = *object_of<EfaEndpoint>(&handle->fid);
  if (!rule(flags == (kReads ? FI_COMPLETION : FI_COMPLETION | FI_DELIVERY_COMPLETE),
            "a write completes on delivery, and no request is fenced or injected") ||
      !rule(message->iov_count == 1 && message->rma_iov_count == 1, "a request has one range") ||
      !rule(message->desc != nullptr && message->desc[0] != nullptr, "memory has a descriptor")) {
    return -FI_EINVAL;
  }
  if (endpoint.requests.size() == endpoint.depth || efa().random() % 16 == 0) return -FI_EAGAIN;
  std::memset(message->context, 0xdb, sizeof(fi_context2));
  endpoint.requests.push_back({kReads, endpoint.table->peers.at(message->addr), *message->msg_iov,
                               static_cast<EfaRegion*>(message->desc[0])->key, *message->rma_iov,
                               message->context, endpoint.domain->direct});
  return 0;
}

int open_queue(fid_domain* /*domain*/, fi_cq_attr* wanted, fid_cq** made, void* /*context*/) {
  static fi_ops_cq operations = [] {
    fi_ops_cq table{};
    table.read = read_queue;
    table.readerr = [](fid_cq* handle, fi_cq_err_entry* entry, uint64_t) -> ssize_t {
      const auto lock = hold();
      std::vector<void*>& failed = object_of<EfaQueue>(&handle->fid)->failed;
      entry->op_context = failed.back();
      entry->err = FI_EIO;
      entry->prov_errno = 1;
      failed.pop_back();
      return 1;
    };
    table.strerror = [](fid_cq*, int, const void*, char*, size_t) {
      return "unresponsive receiver";
    };
    return table;
  }();
  const auto lock = hold();
  if (!rule(wanted->wait_obj == FI_WAIT_NONE, "there are no wait objects") ||
      !rule(wanted->format == FI_CQ_FORMAT_CONTEXT, "a completion is only its context")) {
    return -FI_ENOSYS;
  }
  auto* queue = make<EfaQueue>(FI_CLASS_CQ);
  queue->ops = &operations;
  queue->size = wanted->size;
  *made = queue;
  return 0;
}

int open_events(fid_fabric* /*fabric*/, fi_eq_attr* wanted, fid_eq** made, void* /*context*/) {
  static fi_ops_eq operations = [] {
    fi_ops_eq table{};
    table.read = [](fid_eq*, uint32_t*, void*, size_t, uint64_t) -> ssize_t {
      const auto lock = hold();
      return efa().model.own_packets_fail ? -FI_EAVAIL : -FI_EAGAIN;
    };
    table.readerr = [](fid_eq*, fi_eq_err_entry* entry, uint64_t) -> ssize_t {
      entry->err = FI_EHOSTUNREACH;
      return sizeof *entry;
    };
    return table;
  }();
  const auto lock = hold();
  rule(wanted->wait_obj == FI_WAIT_NONE, "there are no wait objects");
  *made = make<fid_eq>(FI_CLASS_EQ);
  (*made)->ops = &operations;
  return 0;
}

int open_table(fid_domain* /*domain*/, fi_av_attr* wanted, fid_av** made, void* /*context*/) {
  static fi_ops_av operations = [] {
    fi_ops_av table{};
    table.insert = [](fid_av* handle, const void* address, size_t, fi_addr_t* number, uint64_t,
                      void*) {
      const auto lock = hold();
      std::vector<uint64_t>& peers = object_of<EfaTable>(&handle->fid)->peers;
      *number = peers.size();
      std::memcpy(&peers.emplace_back(), address, sizeof(uint64_t));
      return 1;
    };
    return table;
  }();
  const auto lock = hold();
  rule(wanted->type == FI_AV_TABLE && wanted->flags == 0, "an address vector is a plain table");
  *made = make<EfaTable>(FI_CLASS_AV);
  (*made)->ops = &operations;
  return 0;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** made, void* /*context*/) {
  static fi_ops_ep options{};
  static fi_ops_cm naming{};
  static fi_ops_rma requests{};
  static std::once_flag once;
  std::call_once(once, [] {
    options.setopt = [](fid_t, int, int name, const void*, size_t) {
      const auto lock = hold();
      if (!rule(name == FI_OPT_FI_HMEM_P2P, "the option exists")) return -FI_EINVAL;
      return efa().model.reaches_gpus ? 0 : -FI_EOPNOTSUPP;
    };
    naming.getname = [](fid_t handle, void* into, size_t* size) {
      const EfaAddress address{object_of<EfaEndpoint>(handle)->number};
      std::memcpy(into, address.data(), *size = sizeof address);
      return 0;
    };
    requests.readmsg = post<true>;
    requests.writemsg = post<false>;
  });
  auto* endpoint = make<EfaEndpoint>(FI_CLASS_EP);
  endpoint->ops = &options;
  endpoint->cm = &naming;
  endpoint->rma = &requests;
  endpoint->domain = object_of<EfaDomain>(&domain->fid);
  endpoint->depth = info->tx_attr->size;
  *made = endpoint;
  return 0;
}

int register_memory(fid_t handle, const fi_mr_attr* wanted, uint64_t flags, fid_mr** made) {
  const auto lock = hold();
  const auto* domain = object_of<EfaDomain>(handle);
  const bool on_gpu = wanted->iface != FI_HMEM_SYSTEM;
  const bool by_dma_buf = flags == kEfaDmaBuf;
  if (!rule(!on_gpu || domain->with_gpus, "a GPU's memory needs FI_HMEM") ||
      !rule(flags == 0 || (by_dma_buf && on_gpu && domain->interface >= FI_VERSION(1, 20)),
            "a dma-buf needs interface 1.20")) {
    return -FI_EINVAL;
  }
  auto* region = make<EfaRegion>(FI_CLASS_MR);
  if (by_dma_buf) {
    const auto& range = *reinterpret_cast<const EfaDmaBuf*>(wanted->mr_iov);
    fabric::DmaBuf buffer{};
    rule(::pread(range.fd, &buffer, sizeof buffer, 0) == sizeof buffer &&
             range.offset + range.len <= buffer.size,
         "the range lies in the dma-buf");
    region->start = reinterpret_cast<uintptr_t>(range.base_addr) + range.offset;
    region->size = range.len;
    region->bytes = buffer.bytes + range.offset;
  } else {
    region->bytes = static_cast<std::byte*>(wanted->mr_iov->iov_base);
    region->start = reinterpret_cast<uintptr_t>(region->bytes);
    region->size = wanted->mr_iov->iov_len;
  }
  if (on_gpu) efa().model.gpu_registrations[domain->device] = by_dma_buf;
  region->domain = domain;
  region->access = wanted->access;
  region->mem_desc = region;
  region->key = ++efa().last_number;
  *made = efa().regions[region->key] = region;
  return 0;
}

int open_domain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** made, void* /*context*/) {
  static fi_ops_domain operations{};
  static fi_ops_mr memory{};
  static std::once_flag once;
  std::call_once(once, [] {
    operations.av_open = open_table;
    operations.cq_open = open_queue;
    operations.endpoint = open_endpoint;
    memory.regattr = register_memory;
  });
  auto* domain = make<EfaDomain>(FI_CLASS_DOMAIN);
  domain->ops = &operations;
  domain->mr = &memory;
  domain->device = info->domain_attr->name;
  domain->device.resize(domain->device.size() - std::strlen("-rdm"));
  domain->direct = std::string_view(info->fabric_attr->name) == "efa-direct";
  domain->with_gpus = (info->caps & FI_HMEM) != 0;
  domain->shares_memory = (info->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) != FI_REMOTE_COMM;
  domain->interface = info->fabric_attr->api_version;
  *made = domain;
  return 0;
}

/// An `fi_info` together with all that it points to, except for its names.
struct EfaInfo : fi_info {
  fi_tx_attr tx{};
  fi_rx_attr rx{};
  fi_ep_attr ep{};
  fi_domain_attr domain{};
  fi_fabric_attr fabric{};
  fid_nic card{};
  fi_link_attr link{};
};

char* copy_of(const char* name) { return name == nullptr ? nullptr : ::strdup(name); }

bool check_hints(const fi_info& hints, bool direct) {
  const fi_domain_attr& domain = *hints.domain_attr;
  const int modes =
      kEfaMrModes | (direct ? FI_MR_LOCAL : 0) | ((hints.caps & FI_HMEM) != 0 ? FI_MR_HMEM : 0);
  return rule(hints.ep_attr->type == FI_EP_RDM, "an endpoint is a reliable datagram one") &&
         rule((hints.caps & ~kEfaCaps) == 0, "both fabrics have the capabilities") &&
         rule(!direct || (hints.mode & FI_CONTEXT2) != 0, "efa-direct needs FI_CONTEXT2") &&
         rule((domain.mr_mode & modes) == modes, "the registration modes are accepted") &&
         rule(domain.data_progress == FI_PROGRESS_MANUAL, "progress is manual") &&
         rule(domain.threading == FI_THREAD_SAFE, "any thread registers memory") &&
         rule(hints.tx_attr->msg_order == 0 && hints.rx_attr->msg_order == 0, "there is no order");
}

}  // namespace
}  // namespace towline::test

using namespace towline::test;

EfaControls* towline_efa_controls() { return &efa(); }

uint32_t fi_version() {
  const auto lock = hold();
  return efa().model.release;
}

const char* fi_strerror(int number) { return std::strerror(number); }

fi_info* fi_dupinfo(const fi_info* original) {
  auto* info =
      original == nullptr ? new EfaInfo() : new EfaInfo(*static_cast<const EfaInfo*>(original));
  info->next = nullptr;
  info->tx_attr = &info->tx;
  info->rx_attr = &info->rx;
  info->ep_attr = &info->ep;
  info->domain_attr = &info->domain;
  info->fabric_attr = &info->fabric;
  info->nic = &info->card;
  info->card.link_attr = &info->link;
  for (char** name : {&info->domain.name, &info->fabric.name, &info->fabric.prov_name}) {
    *name = copy_of(*name);
  }
  return info;
}

void fi_freeinfo(fi_info* list) {
  while (list != nullptr) {
    const std::unique_ptr<EfaInfo> info(static_cast<EfaInfo*>(list));
    list = info->next;
    for (char* name : {info->domain.name, info->fabric.name, info->fabric.prov_name})
      std::free(name);
  }
}

int fi_getinfo(uint32_t version, const char* /*node*/, const char* /*service*/, uint64_t /*flags*/,
               const fi_info* hints, fi_info** found) {
  const auto lock = hold();
  const EfaModel& model = efa().model;
  *found = nullptr;
  if (!rule(version <= model.release, "the interface is no newer than the release")) {
    return -FI_ENOSYS;
  }
  if (std::string_view(hints->fabric_attr->prov_name) != "efa" ||
      ((hints->caps & FI_HMEM) != 0 && !model.built_with_cuda)) {
    return -FI_ENODATA;
  }
  fi_info** last = found;
  for (const bool direct : {true, false}) {
    const char* name = direct ? "efa-direct" : "efa";
    const char* wanted = hints->fabric_attr->name;
    if ((direct && !model.direct) || (wanted != nullptr && std::strcmp(wanted, name) != 0) ||
        !check_hints(*hints, direct)) {
      continue;
    }
    for (const std::string& device : model.devices) {
      fi_info* info = *last = fi_dupinfo(hints);
      last = &info->next;
      if (wanted == nullptr) info->fabric_attr->name = copy_of(name);
      info->fabric_attr->api_version = version;
      info->domain_attr->name = copy_of((device + "-rdm").c_str());
      info->domain_attr->ep_cnt = model.most_endpoints;
      info->ep_attr->max_msg_size = size_t{1} << 30U;
      info->nic->link_attr->speed = 100'000'000'000;
    }
  }
  return *found != nullptr ? 0 : -FI_ENODATA;
}

int fi_fabric(fi_fabric_attr* /*wanted*/, fid_fabric** made, void* /*context*/) {
  static fi_ops_fabric operations = [] {
    fi_ops_fabric table{};
    table.domain = open_domain;
    table.eq_open = open_events;
    return table;
  }();
  *made = make<fid_fabric>(FI_CLASS_FABRIC);
  (*made)->ops = &operations;
  return 0;
}
