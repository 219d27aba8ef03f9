// These are the verbs that list, open and query the modelled devices, and register memory.

#include <arpa/inet.h>
#include <sys/mman.h>

#include <algorithm>

#include "simulated/fabric/data_path.hpp"
#include "simulated/fabric/dma_buf.hpp"

#undef ibv_query_port

namespace towline::test::fabric {
namespace {

constexpr int kGidTableSize = 255;
constexpr int kPartitionTableSize = 128;

std::nullptr_t refuse(int reason) { return errno = reason, nullptr; }

/// Returns the code of `active_speed` for a port of four lanes.
uint8_t speed_code(int gigabits) { return static_cast<uint8_t>(32 * gigabits / 100); }

ibv_mr* add_region(ibv_pd* domain, std::byte* bytes, uint64_t size, uint64_t address,
                   unsigned access, int gpu) {
  if (size == 0 ||
      ((access & IBV_ACCESS_REMOTE_WRITE) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0)) {
    return refuse(EINVAL);
  }
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  RegionRecord* record = model.registry->regions.claim();
  if (record == nullptr) return refuse(ENOMEM);
  record->domain = domain->handle;
  record->access = access;
  record->gpu = gpu;
  record->address = address;
  record->size = size;
  record->bytes = bytes;
  ++static_cast<ModelDomain*>(domain)->users;
  ++port_of(domain->context).host->counts.regions;
  const uint32_t key = record->number;
  return new ibv_mr{domain->context, domain, gpu < 0 ? bytes : nullptr, size, 0, key, key};
}

/// Faults the pages in, as pinning does. That fails for a GPU's memory, which the host cannot
/// touch.
bool populate(void* start, size_t size, bool for_writing) {
  constexpr int kPopulateRead = 22;
  constexpr int kPopulateWrite = 23;
  const size_t offset = reinterpret_cast<uintptr_t>(start) % ::getpagesize();
  return ::madvise(static_cast<std::byte*>(start) - offset, offset + size,
                   for_writing ? kPopulateWrite : kPopulateRead) == 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  const size_t size = model.shown != nullptr ? model.shown->ports.size() : 0;
  auto** list = new ibv_device* [size + 1] {};
  // libibverbs promises no order, so this one is the reverse of the buses'.
  for (size_t index = 0; index < size; ++index) list[size - 1 - index] = &model.shown->ports[index];
  if (count != nullptr) *count = static_cast<int>(size);
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

ibv_context* ibv_open_device(ibv_device* device) {
  auto context = std::make_unique<ModelContext>();
  context->device = device;
  context->async_fd = context->events.descriptor();
  if (context->async_fd < 0) return refuse(EMFILE);
  context->num_comp_vectors = 63;
  Host& host = *context->port().host;
  (host.table.is_null ? install_null_data_path : install_modelled_data_path)(context->ops);
  const std::scoped_lock lock(Model::get().mutex);
  context->port().contexts.insert(context.get());
  ++host.counts.contexts;
  return context.release();
}

int ibv_close_device(ibv_context* handle) {
  const std::unique_ptr<ModelContext> context(static_cast<ModelContext*>(handle));
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  if (context->users > 0) model.misuse(context->device->name, " was closed while in use");
  context->port().contexts.erase(context.get());
  --context->port().host->counts.contexts;
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* limits) {
  *limits = {};
  const PortId id = port_of(context).id;
  limits->node_guid = htobe64(0xa088c20300000000 + id.host * 0x100 + id.index);
  limits->vendor_id = 0x2c9;
  limits->vendor_part_id = port_of(context).table.part_id;
  limits->phys_port_cnt = 1;
  limits->max_mr_size = UINT64_MAX;
  limits->max_qp_wr = kMostRequests;
  limits->max_cqe = kMostCompletions;
  limits->max_sge = limits->max_sge_rd = kMostGatherEntries;
  limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = kMostReadsInFlight;
  limits->max_pkeys = kPartitionTableSize;
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t number, _compat_ibv_port_attr* found) {
  if (number != 1) return EINVAL;
  const std::scoped_lock lock(Model::get().mutex);
  const Port& port = port_of(context);
  const PortTable& table = port.table;
  auto& attributes = *reinterpret_cast<ibv_port_attr*>(found);
  attributes = {};
  attributes.state = table.is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  attributes.link_layer = table.is_ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  attributes.max_mtu = attributes.active_mtu = IBV_MTU_4096;
  attributes.max_msg_sz = kGiB;
  attributes.gid_tbl_len = table.is_ethernet ? kGidTableSize : 8;
  attributes.pkey_tbl_len = table.is_ethernet ? 1 : kPartitionTableSize;
  // A port that is down tells neither its rate nor its LID.
  attributes.active_width = 2;
  attributes.active_speed = table.is_up ? speed_code(table.gigabits) : 1;
  if (table.is_ethernet) {
    attributes.flags = IBV_QPF_GRH_REQUIRED;
  } else {
    attributes.lid = table.is_up ? port.lid : 0xffff;
    attributes.sm_lid = table.is_up ? 1 : 0;
  }
  return 0;
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t number, uint32_t index, ibv_gid_entry* entry,
                      uint32_t /*flags*/, size_t /*size*/) {
  if (number != 1 || index >= kGidTableSize) return EINVAL;
  const std::scoped_lock lock(Model::get().mutex);
  const auto found = port_of(context).gids.find(index);
  if (found == port_of(context).gids.end()) return ENODATA;
  *entry = found->second;
  return 0;
}

int ibv_query_pkey(ibv_context* context, uint8_t number, int index, __be16* key) {
  if (number != 1 || index < 0 || index >= kPartitionTableSize) return errno = EINVAL, -1;
  const std::vector<uint16_t>& partitions = port_of(context).table.partitions;
  *key = index < std::ssize(partitions) ? htons(partitions[index]) : 0;
  return 0;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  const auto type = static_cast<ModelContext*>(context)->events.pop();
  if (!type) return no_event(context->async_fd);
  *event = {};
  event->element.port_num = 1;
  event->event_type = *type;
  return 0;
}

void ibv_ack_async_event(ibv_async_event* /*event*/) {}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  ++static_cast<ModelContext*>(context)->users;
  return new ModelDomain{{context, ++model.registry->last_domain}};
}

int ibv_dealloc_pd(ibv_pd* handle) {
  auto* domain = static_cast<ModelDomain*>(handle);
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  if (domain->users > 0) return model.misuse("a protection domain was freed in use"), EBUSY;
  --static_cast<ModelContext*>(domain->context)->users;
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t size, uint64_t address,
                         unsigned access) {
  if (!port_of(domain->context).host->table.is_null &&
      !populate(start, size, (access & IBV_ACCESS_LOCAL_WRITE) != 0)) {
    return refuse(EFAULT);
  }
  return add_region(domain, static_cast<std::byte*>(start), size, address, access, -1);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t size, uint64_t address, int file,
                          int access) {
  DmaBuf buffer;
  if (::pread(file, &buffer, sizeof buffer, 0) != sizeof buffer) return refuse(EBADF);
  if (offset + size > buffer.size || (offset ^ address) % ::getpagesize() != 0)
    return refuse(EINVAL);
  const Port& port = port_of(domain->context);
  const std::vector<PciPlace>& gpus = port.host->table.gpus;
  const auto gpu = std::ranges::find(gpus, buffer.bus_id.data(), &PciPlace::bus_id);
  if (gpu == gpus.end() || !port.table.takes_gpu_memory) return refuse(EOPNOTSUPP);
  return add_region(domain, buffer.bytes + offset, size, address, access, gpu - gpus.begin());
}

int ibv_dereg_mr(ibv_mr* region) {
  Model& model = Model::get();
  const std::scoped_lock lock(model.mutex);
  model.registry->regions.find(region->lkey)->number = 0;
  --static_cast<ModelDomain*>(region->pd)->users;
  --port_of(region->context).host->counts.regions;
  delete region;
  return 0;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace towline::test::fabric
