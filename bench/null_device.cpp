// A libibverbs with one device that moves nothing, and completes each work request as it is posted.
// What remains is Towline's own cost. Each queue pair must be used from one thread.

#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <utility>

namespace {

struct Queue : ibv_cq {
  int completed = 0;
  bool armed = false;
};

struct Channel : ibv_comp_channel {
  Queue* queue = nullptr;
};

int post(ibv_qp* pair, ibv_send_wr* chain, ibv_send_wr** /*refused*/) {
  auto& queue = *static_cast<Queue*>(pair->send_cq);
  for (; chain != nullptr; chain = chain->next) {
    if ((chain->send_flags & IBV_SEND_SIGNALED) != 0) ++queue.completed;
  }
  return std::exchange(queue.armed, false) ? ::eventfd_write(queue.channel->fd, 1) : 0;
}

int poll(ibv_cq* handle, int most, ibv_wc* found) {
  auto& queue = *static_cast<Queue*>(handle);
  const int count = std::min(most, queue.completed);
  queue.completed -= count;
  std::fill_n(found, count, ibv_wc{});
  return count;
}

int arm(ibv_cq* handle, int /*solicited_only*/) {
  static_cast<Queue*>(handle)->armed = true;
  return 0;
}

template <class Object>
int destroy(Object* object) {
  delete object;
  return 0;
}

}  // namespace

#undef ibv_query_port
// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  static ibv_device device{};
  static ibv_device* list = &device;
  std::strcpy(device.name, "null0");
  device.transport_type = IBV_TRANSPORT_IB;
  *count = 1;
  return &list;
}

ibv_context* ibv_open_device(ibv_device* device) {
  auto* context = new ibv_context{};
  context->device = device;
  context->ops.post_send = post;
  context->ops.poll_cq = poll;
  context->ops.req_notify_cq = arm;
  return context;
}

int ibv_query_device(ibv_context* /*context*/, ibv_device_attr* limits) {
  limits->phys_port_cnt = 1;
  limits->max_mr_size = UINT64_MAX;
  limits->max_qp_wr = limits->max_cqe = INT_MAX;
  return 0;
}

int ibv_query_port(ibv_context* /*context*/, uint8_t /*number*/, _compat_ibv_port_attr* found) {
  auto& port = *reinterpret_cast<ibv_port_attr*>(found);
  port.state = IBV_PORT_ACTIVE;
  port.active_mtu = IBV_MTU_4096;
  port.gid_tbl_len = 1;
  port.max_msg_sz = INT_MAX;
  return 0;
}

int _ibv_query_gid_ex(ibv_context*, uint32_t, uint32_t, ibv_gid_entry*, uint32_t, size_t) {
  return 0;
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return new Channel{{context, ::eventfd(0, EFD_CLOEXEC), 0}};
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  ::close(channel->fd);
  return destroy(static_cast<Channel*>(channel));
}

ibv_cq* ibv_create_cq(ibv_context* context, int, void*, ibv_comp_channel* channel, int) {
  auto* queue = new Queue{};
  queue->context = context;
  queue->channel = channel;
  if (channel != nullptr) static_cast<Channel*>(channel)->queue = queue;
  return queue;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** /*context*/) {
  eventfd_t events = 0;
  *queue = static_cast<Channel*>(channel)->queue;
  return ::eventfd_read(channel->fd, &events);
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  auto* pair = new ibv_qp{};
  pair->context = domain->context;
  pair->send_cq = shape->send_cq;
  return pair;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, 0}; }
ibv_mr* ibv_reg_mr_iova2(ibv_pd*, void*, size_t, uint64_t, unsigned) { return new ibv_mr{}; }
int ibv_modify_qp(ibv_qp*, ibv_qp_attr*, int) { return 0; }
void ibv_ack_cq_events(ibv_cq*, unsigned) {}
const char* ibv_wc_status_str(ibv_wc_status) { return "success"; }

void ibv_free_device_list(ibv_device**) {}
int ibv_close_device(ibv_context* context) { return destroy(context); }
int ibv_dealloc_pd(ibv_pd* domain) { return destroy(domain); }
int ibv_dereg_mr(ibv_mr* region) { return destroy(region); }
int ibv_destroy_cq(ibv_cq* queue) { return destroy(static_cast<Queue*>(queue)); }
int ibv_destroy_qp(ibv_qp* pair) { return destroy(pair); }
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
