#pragma once

#include <towline/common/wait.hpp>

namespace towline::cli {

/// From its making on, SIGHUP, SIGINT and SIGTERM make the main thread's waits throw, so that it
/// can clear up. A second one, while the first has not been taken, kills the process. There is one.
class StopSignals {
 public:
  StopSignals();

  /// Waits for one, and takes it. Any later one kills the process at once.
  static void wait();

  /// Dies of the one that has not been taken, if any, as a shell expects.
  static void die_if_pending();

 private:
  InterruptScope scope_;
};

}  // namespace towline::cli
