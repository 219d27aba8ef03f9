#pragma once

#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include <towline/common/error.hpp>

// Each fuzz target defines `exercise` and `seeds`. libfuzzer.cpp or replay.cpp calls them, on the
// main thread.

namespace towline::fuzz {

/// Aborts if the input shows a fault.
void exercise(std::string_view input);

/// Returns valid inputs for the fuzzer to start from.
std::vector<std::string> seeds();

inline void require(bool holds, std::string_view claim) {
  if (holds) return;
  std::cerr << "it does not hold that " << claim << '\n';
  std::abort();
}

/// Returns false if `body` throws one of Towline's own errors. Any other exception is a fault.
template <class Body>
bool accepts(Body body) {
  try {
    body();
    return true;
  } catch (const Error& refusal) {
    require(refusal.code() != Code::kInternal, refusal.what());
    return false;
  }
}

}  // namespace towline::fuzz
