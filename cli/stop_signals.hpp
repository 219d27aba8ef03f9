#pragma once

#include <towline/common/wait.hpp>

namespace towline::cli {

/// Turns SIGHUP, SIGINT and SIGTERM into a CancelledError in the main thread's waits, so that the
/// command can clean up. A second signal kills the process if the first is still pending.
///
/// `main` makes the only instance, and the subcommands use it on the main thread.
class StopSignals {
 public:
  StopSignals();

  /// Blocks until a stop signal arrives, and consumes it. Any later signal kills the process at
  /// once.
  static void wait();

  /// If a signal is still pending, ends the process with that signal, as a shell expects.
  static void die_if_pending();

 private:
  InterruptScope scope_;
};

}  // namespace towline::cli
