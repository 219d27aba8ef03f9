#pragma once

#include <string>
#include <vector>

// The command runs other programs through this header. hub.cpp calls it on the main thread to run
// `hf download`.

namespace towline::cli {

/// The outcome of another program, and the text that it printed.
struct ChildResult {
  bool succeeded = false;
  std::string output;
  std::string errors;
};

/// Runs a program with no shell and no input, and waits for it. A first word without a slash is
/// looked for on PATH. With `show_errors`, its standard error is this process's. If the wait is
/// interrupted, the program is killed. Throws NotFoundError if there is no such program.
ChildResult run_child(std::vector<std::string> words, bool show_errors);

}  // namespace towline::cli
