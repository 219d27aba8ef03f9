#pragma once

#include <ucp/api/ucp.h>

#include <memory>

#include <towline/common/shared_library.hpp>

namespace towline::ucx {

/// The functions of libucp. The library is loaded at run time, so that one build also starts on a
/// machine without it. The backend `ucx` makes all its UCX calls through this table, from any
/// thread.
struct UcxLibrary {
  SharedLibrary library{"libucp.so.0", "UCX 1.13"};
  TOWLINE_FUNCTION(get_version_string, ucp_get_version_string);
  TOWLINE_FUNCTION(get_version, ucp_get_version);
  TOWLINE_FUNCTION(context_query, ucp_context_query);
  TOWLINE_FUNCTION(config_read, ucp_config_read);
  TOWLINE_FUNCTION(config_modify, ucp_config_modify);
  TOWLINE_FUNCTION(config_print, ucp_config_print);
  TOWLINE_FUNCTION(config_release, ucp_config_release);
  TOWLINE_FUNCTION(init_version, ucp_init_version);
  TOWLINE_FUNCTION(cleanup, ucp_cleanup);
  TOWLINE_FUNCTION(mem_map, ucp_mem_map);
  TOWLINE_FUNCTION(mem_unmap, ucp_mem_unmap);
  TOWLINE_FUNCTION(rkey_pack, ucp_rkey_pack);
  TOWLINE_FUNCTION(rkey_buffer_release, ucp_rkey_buffer_release);
  TOWLINE_FUNCTION(ep_rkey_unpack, ucp_ep_rkey_unpack);
  TOWLINE_FUNCTION(rkey_destroy, ucp_rkey_destroy);
  TOWLINE_FUNCTION(worker_create, ucp_worker_create);
  TOWLINE_FUNCTION(worker_destroy, ucp_worker_destroy);
  TOWLINE_FUNCTION(worker_query, ucp_worker_query);
  TOWLINE_FUNCTION(worker_release_address, ucp_worker_release_address);
  TOWLINE_FUNCTION(worker_get_efd, ucp_worker_get_efd);
  TOWLINE_FUNCTION(worker_arm, ucp_worker_arm);
  TOWLINE_FUNCTION(worker_progress, ucp_worker_progress);
  TOWLINE_FUNCTION(ep_create, ucp_ep_create);
  TOWLINE_FUNCTION(ep_close_nbx, ucp_ep_close_nbx);
  TOWLINE_FUNCTION(ep_flush_nbx, ucp_ep_flush_nbx);
  TOWLINE_FUNCTION(get_nbx, ucp_get_nbx);
  TOWLINE_FUNCTION(put_nbx, ucp_put_nbx);
  TOWLINE_FUNCTION(request_check_status, ucp_request_check_status);
  TOWLINE_FUNCTION(request_free, ucp_request_free);
  TOWLINE_FUNCTION(status_string, ucs_status_string);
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
