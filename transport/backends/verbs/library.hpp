#pragma once

#include <infiniband/verbs.h>

#include <memory>

// This lists the `ibv_` functions that Towline calls by their own names, so that each is named once
// for both its declaration and its lookup.
#define TOWLINE_IBV_FUNCTIONS(X) \
  X(get_device_list)             \
  X(free_device_list)            \
  X(open_device)                 \
  X(close_device)                \
  X(query_device)                \
  X(alloc_pd)                    \
  X(dealloc_pd)                  \
  X(dereg_mr)                    \
  X(create_comp_channel)         \
  X(destroy_comp_channel)        \
  X(create_cq)                   \
  X(destroy_cq)                  \
  X(get_cq_event)                \
  X(ack_cq_events)               \
  X(create_qp)                   \
  X(modify_qp)                   \
  X(destroy_qp)                  \
  X(wc_status_str)

namespace towline::verbs {

/// The functions of libibverbs. The library is loaded at run time, so that one build also starts on
/// a machine without it. The backend `verbs` calls through this table from any thread. The data
/// path's calls are inline in the library's header, and need no entry here.
struct VerbsLibrary {
#define TOWLINE_DECLARE(name) decltype(&ibv_##name) name;  // NOLINT(*-macro-parentheses)
  TOWLINE_IBV_FUNCTIONS(TOWLINE_DECLARE)
#undef TOWLINE_DECLARE
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*);
  decltype(&_ibv_query_gid_ex) query_gid;
  decltype(&ibv_reg_mr_iova2) reg_mr;
  /// These two are null in a library that is too old to have them.
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr;
  decltype(&ibv_is_fork_initialized) is_fork_initialized;
};

/// Loads the library on first use. Throws NotFoundError if it is not installed.
const VerbsLibrary& ibv();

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
