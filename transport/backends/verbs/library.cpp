#include <towline/common/shared_library.hpp>
#include <towline/transport/backends/verbs/library.hpp>

namespace towline::verbs {
namespace {

Library load() {
  const SharedLibrary module("libibverbs.so.1", "rdma-core 32");
  Library library{};
  module.bind(library.get_device_list, "ibv_get_device_list");
  module.bind(library.free_device_list, "ibv_free_device_list");
  module.bind(library.open_device, "ibv_open_device");
  module.bind(library.close_device, "ibv_close_device");
  module.bind(library.query_device, "ibv_query_device");
  module.bind(library.query_port, "ibv_query_port");
  module.bind(library.query_gid, "_ibv_query_gid_ex");
  module.bind(library.alloc_pd, "ibv_alloc_pd");
  module.bind(library.dealloc_pd, "ibv_dealloc_pd");
  module.bind(library.reg_mr, "ibv_reg_mr_iova2");
  module.bind(library.dereg_mr, "ibv_dereg_mr");
  module.bind(library.create_comp_channel, "ibv_create_comp_channel");
  module.bind(library.destroy_comp_channel, "ibv_destroy_comp_channel");
  module.bind(library.create_cq, "ibv_create_cq");
  module.bind(library.destroy_cq, "ibv_destroy_cq");
  module.bind(library.get_cq_event, "ibv_get_cq_event");
  module.bind(library.ack_cq_events, "ibv_ack_cq_events");
  module.bind(library.create_qp, "ibv_create_qp");
  module.bind(library.modify_qp, "ibv_modify_qp");
  module.bind(library.destroy_qp, "ibv_destroy_qp");
  module.bind(library.wc_status_str, "ibv_wc_status_str");
  module.bind_if_present(library.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  module.bind_if_present(library.is_fork_initialized, "ibv_is_fork_initialized");
  return library;
}

}  // namespace

const Library& Library::get() {
  static const Library kLibrary = load();
  return kLibrary;
}

}  // namespace towline::verbs
