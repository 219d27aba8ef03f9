#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include <towline/common/shared_library.hpp>

namespace towline::verbs {

/// The functions of libibverbs. The library is loaded at run time, so that one build also starts on
/// a machine without it. The backend `verbs` calls through this table from any thread. The data
/// path's calls are inline in the library's header, and need no entry here.
struct VerbsLibrary {
  SharedLibrary library{"libibverbs.so.1", "rdma-core 32"};
  TOWLINE_FUNCTION(get_device_list, ibv_get_device_list);
  TOWLINE_FUNCTION(free_device_list, ibv_free_device_list);
  TOWLINE_FUNCTION(open_device, ibv_open_device);
  TOWLINE_FUNCTION(close_device, ibv_close_device);
  TOWLINE_FUNCTION(query_device, ibv_query_device);
  TOWLINE_FUNCTION(alloc_pd, ibv_alloc_pd);
  TOWLINE_FUNCTION(dealloc_pd, ibv_dealloc_pd);
  TOWLINE_FUNCTION(dereg_mr, ibv_dereg_mr);
  TOWLINE_FUNCTION(create_comp_channel, ibv_create_comp_channel);
  TOWLINE_FUNCTION(destroy_comp_channel, ibv_destroy_comp_channel);
  TOWLINE_FUNCTION(create_cq, ibv_create_cq);
  TOWLINE_FUNCTION(destroy_cq, ibv_destroy_cq);
  TOWLINE_FUNCTION(get_cq_event, ibv_get_cq_event);
  TOWLINE_FUNCTION(ack_cq_events, ibv_ack_cq_events);
  TOWLINE_FUNCTION(get_async_event, ibv_get_async_event);
  TOWLINE_FUNCTION(ack_async_event, ibv_ack_async_event);
  TOWLINE_FUNCTION(query_pkey, ibv_query_pkey);
  TOWLINE_FUNCTION(create_qp, ibv_create_qp);
  TOWLINE_FUNCTION(modify_qp, ibv_modify_qp);
  TOWLINE_FUNCTION(destroy_qp, ibv_destroy_qp);
  TOWLINE_FUNCTION(wc_status_str, ibv_wc_status_str);
  TOWLINE_FUNCTION(query_gid, _ibv_query_gid_ex);
  TOWLINE_FUNCTION(reg_mr, ibv_reg_mr_iova2);
  /// The header declares this function with an older, shorter struct than the one that it fills.
  using QueryPort = int(ibv_context*, uint8_t, ibv_port_attr*);
  QueryPort* query_port = library.require<QueryPort>("ibv_query_port");
  /// These two are null in a library that is too old to have them.
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr =
      library.find<decltype(ibv_reg_dmabuf_mr)>("ibv_reg_dmabuf_mr");
  decltype(&ibv_is_fork_initialized) is_fork_initialized =
      library.find<decltype(ibv_is_fork_initialized)>("ibv_is_fork_initialized");
};

/// Loads the library on first use. Throws NotFoundError if it is not installed.
inline const VerbsLibrary& ibv() {
  static const VerbsLibrary kLibrary;
  return kLibrary;
}

struct VerbsDeleter {
  void operator()(ibv_device** list) const { ibv().free_device_list(list); }
  void operator()(ibv_context* context) const { ibv().close_device(context); }
  void operator()(ibv_pd* domain) const { ibv().dealloc_pd(domain); }
  void operator()(ibv_mr* region) const { ibv().dereg_mr(region); }
  void operator()(ibv_comp_channel* channel) const { ibv().destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { ibv().destroy_cq(queue); }
  void operator()(ibv_qp* pair) const { ibv().destroy_qp(pair); }
};

/// Owns one verbs object.
template <class T>
using VerbsHandle = std::unique_ptr<T, VerbsDeleter>;

}  // namespace towline::verbs
