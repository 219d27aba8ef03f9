#pragma once

#include <functional>
#include <string>
#include <thread>

#include <towline/common/error.hpp>

// `Loop` and `ThreadPool` use this file to start their threads, and to run tasks on them.

namespace towline {

/// Starts a thread called `name` that runs `body`, or throws ResourceError. The thread blocks all
/// signals but faults, so the host program still gets its own, and it hands slow frees to the
/// background. Any thread may call this.
std::thread start_task_thread(const std::string& name, std::function<void()> body);

/// Logs a task's failure as a warning, and does nothing if `outcome` is ok. It never throws.
void log_task_failure(const Status& outcome);

/// Marks the calling thread as running a task. `Loop::try_run` refuses such a thread, so that one
/// task never runs inside another.
struct TaskScope {
  static inline thread_local int depth = 0;

  TaskScope() { ++depth; }
  TaskScope(const TaskScope&) = delete;
  TaskScope& operator=(const TaskScope&) = delete;
  ~TaskScope() { --depth; }
};

}  // namespace towline
