#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <optional>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/common/wait.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/options.hpp>

// This header has what the extension's files share, and only they include it. Its functions run on
// the Python thread that made the call, with the GIL held unless a comment says otherwise.

namespace towline::python {

namespace py = pybind11;

/// Runs Python's signal handlers, and throws what one of them raises. An InterruptScope calls it
/// during a wait, on a thread that does not hold the GIL.
void check_signals();

/// Constructing one turns the debug log on or off, to follow the level of the logger "towline".
/// `logging` has no hook for a change of level, so every call that enters the engine looks again.
/// That costs two attribute reads.
struct FollowLogLevel {
  FollowLogLevel();
};

/// Releases the GIL around a call that may wait. Other Python threads run meanwhile, and Ctrl-C
/// ends the wait.
class WithoutGil {
 private:
  FollowLogLevel following_;
  py::gil_scoped_release released_;
  InterruptScope interruptible_{check_signals};
};

using Blocks = py::call_guard<WithoutGil>;

/// Runs `body` without the GIL, for a binding whose other parts need the GIL.
template <class Body>
auto blocking(Body body) {
  const WithoutGil scope;
  return body();
}

/// Makes a class's destructor run without the GIL, because it may wait for a thread that needs the
/// GIL to free a tensor.
using Handle = py::release_gil_before_calling_cpp_dtor;

inline std::optional<Duration> to_duration(std::optional<double> seconds) {
  if (!seconds) return std::nullopt;
  return from_seconds(*seconds);
}

/// Converts text that may hold a user's bytes. Bytes that are not UTF-8 become escapes.
py::str to_str(std::string_view raw);

/// Makes `error` Python's current exception.
void set_python_error(const Error& error);

/// Borrows a dict of tensors, or takes a TensorSet as it is. With `values_only`, a lazy conjugate
/// or negation is evaluated instead of being refused.
TensorSet to_tensor_set(py::handle tensors, bool values_only);

/// Unpacks the 64-bit numbers that Python's `arguments.rows` has packed.
Dims to_dims(std::string_view packed);

/// Maps the names of an agent's options to their values, as text.
using Settings = std::map<std::string, std::string>;
AgentOptions to_agent_options(const Settings& settings);

/// Sends Towline's log to the Python logger "towline", until the interpreter exits.
void send_log_to_python();

void bind_awaiting(py::module_& module);
void bind_devices(py::module_& module);
void bind_group(py::module_& module);
void bind_guard(py::module_& module);
void bind_kv(py::module_& module);
void bind_offload(py::module_& module);
void bind_transport(py::module_& module);
void bind_pool(py::module_& module);
void bind_record(py::module_& module);
void bind_reload(py::module_& module);
void bind_store(py::module_& module);
void bind_tensors(py::module_& module);
void bind_vae(py::module_& module);
void bind_views(py::module_& module);

}  // namespace towline::python
