#include <iostream>

#include <towline/common/background.hpp>
#include <towline/common/debug.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/event.hpp>

#include "bindings.hpp"

// This file sends Towline's log to the Python logger "towline". A thread that logs may hold a lock
// that the GIL's holder is waiting for, so messages reach Python by way of the background thread.

namespace towline::python {
namespace {

/// Only the background thread touches this flag.
bool interpreter_is_ending = false;

// These are set once, at import. The Python objects are never freed.
bool environment_wants_debug = false;
py::handle towline_logger;
py::handle root_logger;
py::handle level_attribute;

/// True if the logger was at DEBUG when FollowLogLevel last looked.
std::atomic<bool> logger_wants_debug = false;

void write_to_stderr(std::string_view message) { std::cerr << text("towline: ", message, '\n'); }

void deliver(LogLevel level, const std::string& message) {
  if (interpreter_is_ending) return;
  const py::gil_scoped_acquire held;
  try {
    if (level != LogLevel::kDebug) {
      towline_logger.attr(level == LogLevel::kWarning ? "warning" : "info")("%s", to_str(message));
    } else if (towline_logger.attr("hasHandlers")().cast<bool>()) {
      towline_logger.attr("debug")("%s", to_str(message));
    } else {
      write_to_stderr(message);  // With no handler, `logging` would show only warnings.
    }
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("towline's log");
  }
}

void flush_log() {
  const Event delivered;
  run_in_background([delivered] { delivered.set(); });
  blocking([&] { delivered.wait(); });
}

void stop_logging() {
  set_debug_log(environment_wants_debug);
  set_log_sink({});
  run_in_background([] { interpreter_is_ending = true; });
  flush_log();
}

/// Has `multiprocessing` flush the log as a child ends, because its children run its finalizers but
/// no exit handlers.
void flush_as_a_child_ends(py::handle multiprocessing) {
  multiprocessing.attr("Finalize")(py::none(), py::cpp_function(flush_log),
                                   py::arg("exitpriority") = 0);
}

}  // namespace

FollowLogLevel::FollowLogLevel() {
  // This is `getEffectiveLevel`, without the cost of running Python code.
  constexpr int kNotSet = 0;
  constexpr int kDebug = 10;
  auto level = py::getattr(towline_logger, level_attribute).cast<int>();
  if (level == kNotSet) level = py::getattr(root_logger, level_attribute).cast<int>();
  if ((level <= kDebug) == logger_wants_debug) return;
  logger_wants_debug = level <= kDebug;
  set_debug_log(logger_wants_debug || environment_wants_debug);
}

void send_log_to_python() {
  const py::object get_logger = py::module_::import("logging").attr("getLogger");
  towline_logger = get_logger("towline").release();
  root_logger = get_logger().release();
  level_attribute = PyUnicode_InternFromString("level");
  environment_wants_debug = debug_log_is_on;
  // Exit handlers run last to first, so this one runs after Towline's others and before that of
  // `logging`.
  py::module_::import("atexit").attr("register")(py::cpp_function(stop_logging));
  const py::module_ multiprocessing = py::module_::import("multiprocessing.util");
  flush_as_a_child_ends(multiprocessing);
  multiprocessing.attr("register_after_fork")(multiprocessing,
                                              py::cpp_function(flush_as_a_child_ends));
  set_log_sink([](LogLevel level, std::string_view message) {
    if (level != LogLevel::kDebug || logger_wants_debug) {
      run_in_background([level, kept = std::string(message)] { deliver(level, kept); });
    } else if (environment_wants_debug) {
      write_to_stderr(message);
    }
  });
}

}  // namespace towline::python
