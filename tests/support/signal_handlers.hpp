#pragma once

#include <csignal>
#include <vector>

namespace towline::test {

/// Returns the handler of each signal that a program may use.
inline std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> found;
  for (int signal = 1; signal < SIGRTMIN - 2; ++signal) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    found.push_back(action.sa_handler);
  }
  return found;
}

}  // namespace towline::test
