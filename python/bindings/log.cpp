#include <towline/common/background.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/event.hpp>

#include "bindings.hpp"

// A thread that logs may hold a lock that the GIL's holder is waiting for. So messages reach
// Python by way of the background thread.

namespace towline::python {
namespace {

/// Only the background thread touches it.
bool interpreter_is_ending = false;

void deliver(LogLevel level, const std::string& message) {
  if (interpreter_is_ending) return;
  const py::gil_scoped_acquire held;
  try {
    py::module_::import("logging").attr("getLogger")("towline").attr(
        level == LogLevel::kWarning ? "warning" : "info")("%s", to_str(message));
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
  set_log_sink({});
  run_in_background([] { interpreter_is_ending = true; });
  flush_log();
}

/// The children of `multiprocessing` run its finalizers, and no exit handler.
void flush_as_a_child_ends(py::handle multiprocessing) {
  multiprocessing.attr("Finalize")(py::none(), py::cpp_function(flush_log),
                                   py::arg("exitpriority") = 0);
}

}  // namespace

void send_log_to_python() {
  // Exit handlers run last to first, so this comes after Towline's others and before `logging`'s.
  py::module_::import("logging");
  py::module_::import("atexit").attr("register")(py::cpp_function(stop_logging));
  const py::module_ multiprocessing = py::module_::import("multiprocessing.util");
  flush_as_a_child_ends(multiprocessing);
  multiprocessing.attr("register_after_fork")(multiprocessing,
                                              py::cpp_function(flush_as_a_child_ends));
  set_log_sink([](LogLevel level, std::string_view message) {
    run_in_background([level, kept = std::string(message)] { deliver(level, kept); });
  });
}

}  // namespace towline::python
