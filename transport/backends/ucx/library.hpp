#pragma once

#include <ucp/api/ucp.h>

#include <memory>

#include <towline/common/error.hpp>

namespace towline::ucx {

/// libucp, loaded at run time so that one build also starts on a machine without it.
struct Library {
  /// Throws NotFoundError when it is not installed.
  static const Library& get();

  decltype(&ucp_get_version_string) get_version_string;
  decltype(&ucp_get_version) get_version;
  decltype(&ucp_context_query) context_query;
  decltype(&ucs_status_string) status_string;
  decltype(&ucp_config_read) config_read;
  decltype(&ucp_config_modify) config_modify;
  decltype(&ucp_config_release) config_release;
  decltype(&ucp_init_version) init_version;
  decltype(&ucp_cleanup) cleanup;
  decltype(&ucp_mem_map) mem_map;
  decltype(&ucp_mem_unmap) mem_unmap;
  decltype(&ucp_rkey_pack) rkey_pack;
  decltype(&ucp_rkey_buffer_release) rkey_buffer_release;
  decltype(&ucp_ep_rkey_unpack) ep_rkey_unpack;
  decltype(&ucp_rkey_destroy) rkey_destroy;
  decltype(&ucp_worker_create) worker_create;
  decltype(&ucp_worker_destroy) worker_destroy;
  decltype(&ucp_worker_query) worker_query;
  decltype(&ucp_worker_release_address) worker_release_address;
  decltype(&ucp_worker_get_efd) worker_get_efd;
  decltype(&ucp_worker_arm) worker_arm;
  decltype(&ucp_worker_progress) worker_progress;
  decltype(&ucp_ep_create) ep_create;
  decltype(&ucp_ep_close_nbx) ep_close_nbx;
  decltype(&ucp_ep_flush_nbx) ep_flush_nbx;
  decltype(&ucp_get_nbx) get_nbx;
  decltype(&ucp_put_nbx) put_nbx;
  decltype(&ucp_request_check_status) request_check_status;
  decltype(&ucp_request_free) request_free;
};

struct Release {
  void operator()(ucp_config_t* config) const { Library::get().config_release(config); }
  void operator()(ucp_context* context) const { Library::get().cleanup(context); }
  void operator()(ucp_worker* worker) const { Library::get().worker_destroy(worker); }
  void operator()(ucp_rkey* key) const { Library::get().rkey_destroy(key); }
  /// Only the handle: a request that is under way runs on.
  void operator()(void* request) const { Library::get().request_free(request); }
};

/// Owns one UCX object.
template <class T>
using Handle = std::unique_ptr<T, Release>;

using Request = Handle<void>;

/// "UCX cannot <action>: <reason>", unless `status` is UCS_OK.
Status to_status(ucs_status_t status, std::string_view action, Code code = Code::kResource);

}  // namespace towline::ucx
