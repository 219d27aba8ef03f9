#pragma once

#include <infiniband/verbs.h>

#include <memory>

namespace towline::verbs {

/// libibverbs, loaded at run time so that one build also starts on a machine without it.
/// The data path's calls are inline in its header, and need no entry here.
struct Library {
  /// Throws NotFoundError when it is not installed.
  static const Library& get();

  decltype(&ibv_get_device_list) get_device_list;
  decltype(&ibv_free_device_list) free_device_list;
  decltype(&ibv_open_device) open_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_query_device) query_device;
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*);
  decltype(&_ibv_query_gid_ex) query_gid;
  decltype(&ibv_alloc_pd) alloc_pd;
  decltype(&ibv_dealloc_pd) dealloc_pd;
  decltype(&ibv_reg_mr_iova2) reg_mr;
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_qp) create_qp;
  decltype(&ibv_modify_qp) modify_qp;
  decltype(&ibv_destroy_qp) destroy_qp;
  decltype(&ibv_wc_status_str) wc_status_str;
  /// Null in a library that is too old to have them.
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr;
  decltype(&ibv_is_fork_initialized) is_fork_initialized;
};

struct Release {
  void operator()(ibv_device** list) const { Library::get().free_device_list(list); }
  void operator()(ibv_context* context) const { Library::get().close_device(context); }
  void operator()(ibv_pd* domain) const { Library::get().dealloc_pd(domain); }
  void operator()(ibv_mr* region) const { Library::get().dereg_mr(region); }
  void operator()(ibv_comp_channel* channel) const { Library::get().destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { Library::get().destroy_cq(queue); }
  void operator()(ibv_qp* pair) const { Library::get().destroy_qp(pair); }
};

/// Owns one verbs object.
template <class T>
using Handle = std::unique_ptr<T, Release>;

}  // namespace towline::verbs
