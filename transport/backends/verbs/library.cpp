#include <towline/common/shared_library.hpp>
#include <towline/transport/backends/verbs/library.hpp>

namespace towline::verbs {
namespace {

VerbsLibrary load() {
  const SharedLibrary module("libibverbs.so.1", "rdma-core 32");
  VerbsLibrary library{};
#define TOWLINE_BIND(name) module.bind(library.name, "ibv_" #name);
  TOWLINE_IBV_FUNCTIONS(TOWLINE_BIND)
#undef TOWLINE_BIND
  module.bind(library.query_port, "ibv_query_port");
  module.bind(library.query_gid, "_ibv_query_gid_ex");
  module.bind(library.reg_mr, "ibv_reg_mr_iova2");
  module.bind_if_present(library.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  module.bind_if_present(library.is_fork_initialized, "ibv_is_fork_initialized");
  return library;
}

}  // namespace

const VerbsLibrary& ibv() {
  static const VerbsLibrary kLibrary = load();
  return kLibrary;
}

}  // namespace towline::verbs
