#include <dlfcn.h>

#include <towline/common/error.hpp>
#include <towline/transport/verbs/library.hpp>

namespace towline::verbs {
namespace {

Library load() {
  // Never unloaded: registrations can outlive every agent.
  void* module = ::dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) throw NotFoundError("libibverbs is not installed");
  const auto bind = [&]<class Function>(Function*& slot, const char* name) {
    slot = reinterpret_cast<Function*>(::dlsym(module, name));
    if (slot == nullptr) throw ResourceError("libibverbs lacks ", name, " (rdma-core 32 has it)");
  };
  Library library{};
  bind(library.get_device_list, "ibv_get_device_list");
  bind(library.free_device_list, "ibv_free_device_list");
  bind(library.open_device, "ibv_open_device");
  bind(library.close_device, "ibv_close_device");
  bind(library.query_device, "ibv_query_device");
  bind(library.query_port, "ibv_query_port");
  bind(library.query_gid, "_ibv_query_gid_ex");
  bind(library.alloc_pd, "ibv_alloc_pd");
  bind(library.dealloc_pd, "ibv_dealloc_pd");
  bind(library.reg_mr, "ibv_reg_mr_iova2");
  bind(library.dereg_mr, "ibv_dereg_mr");
  bind(library.create_comp_channel, "ibv_create_comp_channel");
  bind(library.destroy_comp_channel, "ibv_destroy_comp_channel");
  bind(library.create_cq, "ibv_create_cq");
  bind(library.destroy_cq, "ibv_destroy_cq");
  bind(library.get_cq_event, "ibv_get_cq_event");
  bind(library.ack_cq_events, "ibv_ack_cq_events");
  bind(library.create_qp, "ibv_create_qp");
  bind(library.modify_qp, "ibv_modify_qp");
  bind(library.destroy_qp, "ibv_destroy_qp");
  bind(library.wc_status_str, "ibv_wc_status_str");
  library.is_fork_initialized = reinterpret_cast<decltype(library.is_fork_initialized)>(
      ::dlsym(module, "ibv_is_fork_initialized"));
  return library;
}

}  // namespace

const Library& Library::get() {
  static const Library kLibrary = load();
  return kLibrary;
}

}  // namespace towline::verbs
