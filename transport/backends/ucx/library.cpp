#include <array>
#include <csignal>
#include <optional>

#include <towline/transport/backends/ucx/library.hpp>

namespace towline::ucx {
namespace {

/// Loads the library and then restores the signal handlers, because UCX replaces several as it
/// loads.
UcxLibrary load_and_keep_signals() {
  constexpr std::array kSignals{SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
  std::array<struct sigaction, kSignals.size()> saved{};
  stack_t stack{};
  for (size_t i = 0; i < saved.size(); ++i) ::sigaction(kSignals.at(i), nullptr, &saved.at(i));
  ::sigaltstack(nullptr, &stack);
  std::optional<UcxLibrary> library;
  const Status loaded = attempt([&] { library.emplace(); });
  for (size_t i = 0; i < saved.size(); ++i) ::sigaction(kSignals.at(i), &saved.at(i), nullptr);
  ::sigaltstack(&stack, nullptr);
  loaded.check();
  return *library;  // NOLINT(bugprone-unchecked-optional-access): it is there if it loaded.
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
