#include <array>
#include <csignal>

#include <towline/common/shared_library.hpp>
#include <towline/transport/backends/ucx/library.hpp>

namespace towline::ucx {
namespace {

/// Undoes what is done to the signal handlers while it lives. UCX takes several as it loads.
class SignalKeeper {
 public:
  SignalKeeper() {
    for (size_t i = 0; i < kSignals.size(); ++i)
      ::sigaction(kSignals.at(i), nullptr, &saved_.at(i));
    ::sigaltstack(nullptr, &stack_);
  }
  SignalKeeper(const SignalKeeper&) = delete;
  SignalKeeper& operator=(const SignalKeeper&) = delete;
  ~SignalKeeper() {
    for (size_t i = 0; i < kSignals.size(); ++i)
      ::sigaction(kSignals.at(i), &saved_.at(i), nullptr);
    ::sigaltstack(&stack_, nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};

  std::array<struct sigaction, kSignals.size()> saved_{};
  stack_t stack_{};
};

Library load() {
  const SignalKeeper keeper;
  const SharedLibrary module("libucp.so.0", "UCX 1.13");
  Library library{};
  module.bind(library.get_version_string, "ucp_get_version_string");
  module.bind(library.get_version, "ucp_get_version");
  module.bind(library.context_query, "ucp_context_query");
  module.bind(library.status_string, "ucs_status_string");
  module.bind(library.config_read, "ucp_config_read");
  module.bind(library.config_modify, "ucp_config_modify");
  module.bind(library.config_release, "ucp_config_release");
  module.bind(library.init_version, "ucp_init_version");
  module.bind(library.cleanup, "ucp_cleanup");
  module.bind(library.mem_map, "ucp_mem_map");
  module.bind(library.mem_unmap, "ucp_mem_unmap");
  module.bind(library.rkey_pack, "ucp_rkey_pack");
  module.bind(library.rkey_buffer_release, "ucp_rkey_buffer_release");
  module.bind(library.ep_rkey_unpack, "ucp_ep_rkey_unpack");
  module.bind(library.rkey_destroy, "ucp_rkey_destroy");
  module.bind(library.worker_create, "ucp_worker_create");
  module.bind(library.worker_destroy, "ucp_worker_destroy");
  module.bind(library.worker_query, "ucp_worker_query");
  module.bind(library.worker_release_address, "ucp_worker_release_address");
  module.bind(library.worker_get_efd, "ucp_worker_get_efd");
  module.bind(library.worker_arm, "ucp_worker_arm");
  module.bind(library.worker_progress, "ucp_worker_progress");
  module.bind(library.ep_create, "ucp_ep_create");
  module.bind(library.ep_close_nbx, "ucp_ep_close_nbx");
  module.bind(library.ep_flush_nbx, "ucp_ep_flush_nbx");
  module.bind(library.get_nbx, "ucp_get_nbx");
  module.bind(library.put_nbx, "ucp_put_nbx");
  module.bind(library.request_check_status, "ucp_request_check_status");
  module.bind(library.request_free, "ucp_request_free");
  return library;
}

}  // namespace

const Library& Library::get() {
  static const Library kLibrary = load();
  return kLibrary;
}

Status to_status(ucs_status_t status, std::string_view action, Code code) {
  if (status == UCS_OK) return {};
  return Status::of(code, "UCX cannot ", action, ": ", Library::get().status_string(status));
}

}  // namespace towline::ucx
