#include <array>
#include <csignal>

#include <towline/common/shared_library.hpp>
#include <towline/transport/backends/ucx/library.hpp>

namespace towline::ucx {
namespace {

UcxLibrary load() {
  const SharedLibrary module("libucp.so.0", "UCX 1.13");
  UcxLibrary library{};
#define TOWLINE_BIND(name) module.bind(library.name, "ucp_" #name);
  TOWLINE_UCP_FUNCTIONS(TOWLINE_BIND)
#undef TOWLINE_BIND
  module.bind(library.status_string, "ucs_status_string");
  return library;
}

/// Loads the library and then restores the signal handlers, because UCX replaces several as it
/// loads.
UcxLibrary load_and_keep_signals() {
  constexpr std::array kSignals{SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
  std::array<struct sigaction, kSignals.size()> saved{};
  stack_t stack{};
  for (size_t i = 0; i < saved.size(); ++i) ::sigaction(kSignals.at(i), nullptr, &saved.at(i));
  ::sigaltstack(nullptr, &stack);
  UcxLibrary library{};
  const Status loaded = attempt([&] { library = load(); });
  for (size_t i = 0; i < saved.size(); ++i) ::sigaction(kSignals.at(i), &saved.at(i), nullptr);
  ::sigaltstack(&stack, nullptr);
  loaded.check();
  return library;
}

}  // namespace

const UcxLibrary& ucp() {
  static const UcxLibrary kLibrary = load_and_keep_signals();
  return kLibrary;
}

Status to_status(ucs_status_t status, std::string_view action, Code code) {
  if (status == UCS_OK) return {};
  return Status::of(code, "UCX cannot ", action, ": ", ucp().status_string(status));
}

}  // namespace towline::ucx
