#pragma once

#include <array>
#include <csignal>

namespace towline {

/// Puts the program's signal handlers back when it is destroyed. The backends `ucx` and `libfabric`
/// hold one while they load their libraries, which replace several handlers as they load. It
/// belongs to the thread that made it.
class SignalKeeper {
 public:
  SignalKeeper() {
    for (size_t i = 0; i < saved_.size(); ++i) ::sigaction(kSignals.at(i), nullptr, &saved_.at(i));
    ::sigaltstack(nullptr, &stack_);
  }
  SignalKeeper(const SignalKeeper&) = delete;
  SignalKeeper& operator=(const SignalKeeper&) = delete;

  ~SignalKeeper() {
    for (size_t i = 0; i < saved_.size(); ++i) ::sigaction(kSignals.at(i), &saved_.at(i), nullptr);
    ::sigaltstack(&stack_, nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGHUP, SIGINT, SIGILL,  SIGABRT,
                                       SIGBUS, SIGFPE, SIGSEGV, SIGTERM};

  std::array<struct sigaction, kSignals.size()> saved_{};
  stack_t stack_{};
};

}  // namespace towline
