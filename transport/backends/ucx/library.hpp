#pragma once

#include <ucp/api/ucp.h>

#include <memory>

#include <towline/common/error.hpp>

// This lists the `ucp_` functions that Towline calls, so that each is named once for both its
// declaration and its lookup.
#define TOWLINE_UCP_FUNCTIONS(X) \
  X(get_version_string)          \
  X(get_version)                 \
  X(context_query)               \
  X(config_read)                 \
  X(config_modify)               \
  X(config_release)              \
  X(init_version)                \
  X(cleanup)                     \
  X(mem_map)                     \
  X(mem_unmap)                   \
  X(rkey_pack)                   \
  X(rkey_buffer_release)         \
  X(ep_rkey_unpack)              \
  X(rkey_destroy)                \
  X(worker_create)               \
  X(worker_destroy)              \
  X(worker_query)                \
  X(worker_release_address)      \
  X(worker_get_efd)              \
  X(worker_arm)                  \
  X(worker_progress)             \
  X(ep_create)                   \
  X(ep_close_nbx)                \
  X(ep_flush_nbx)                \
  X(get_nbx)                     \
  X(put_nbx)                     \
  X(request_check_status)        \
  X(request_free)

namespace towline::ucx {

/// The functions of libucp. The library is loaded at run time, so that one build also starts on a
/// machine without it. The backend `ucx` makes all its UCX calls through this table, from any
/// thread.
struct UcxLibrary {
#define TOWLINE_DECLARE(name) decltype(&ucp_##name) name;  // NOLINT(*-macro-parentheses)
  TOWLINE_UCP_FUNCTIONS(TOWLINE_DECLARE)
#undef TOWLINE_DECLARE
  decltype(&ucs_status_string) status_string;
};

/// Loads the library on first use. Throws NotFoundError if it is not installed.
const UcxLibrary& ucp();

struct UcxDeleter {
  void operator()(ucp_config_t* config) const { ucp().config_release(config); }
  void operator()(ucp_context* context) const { ucp().cleanup(context); }
  void operator()(ucp_worker* worker) const { ucp().worker_destroy(worker); }
  void operator()(ucp_rkey* key) const { ucp().rkey_destroy(key); }
  /// This frees only the handle. A request that is under way runs on.
  void operator()(void* request) const { ucp().request_free(request); }
};

/// Owns one UCX object.
template <class T>
using UcxHandle = std::unique_ptr<T, UcxDeleter>;

using UcxRequest = UcxHandle<void>;

/// Returns the error "UCX cannot <action>: <reason>", or an ok status for UCS_OK.
Status to_status(ucs_status_t status, std::string_view action, Code code = Code::kResource);

}  // namespace towline::ucx
