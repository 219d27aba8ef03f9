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

namespace towline::python {

namespace py = pybind11;

/// For an InterruptScope on a thread that does not hold the GIL.
void check_signals();

/// For a call that may wait: other Python threads run meanwhile, and Ctrl-C ends the wait.
class WithoutGil {
 private:
  py::gil_scoped_release released_;
  InterruptScope interruptible_{check_signals};
};

using Blocks = py::call_guard<WithoutGil>;

/// For the blocking part of a call that also needs the GIL.
template <class Body>
auto blocking(Body body) {
  const WithoutGil scope;
  return body();
}

/// For a class whose destructor may wait for a thread that needs the GIL to free a tensor.
using Handle = py::release_gil_before_calling_cpp_dtor;

inline std::optional<Duration> to_duration(std::optional<double> seconds) {
  if (!seconds) return std::nullopt;
  return from_seconds(*seconds);
}

/// Text that may hold a user's bytes.
py::str to_str(std::string_view raw);

/// Makes `error` Python's current exception.
void set_python_error(const Error& error);

/// Borrows a dict of tensors, or takes a TensorSet as it is. With `values_only`, a lazy conjugate
/// or negation is worked out instead of being refused.
TensorSet to_tensor_set(py::handle tensors, bool values_only);

/// From what `arguments.rows` gives.
Dims to_dims(std::string_view packed);

/// An agent's options by name, as text.
using Settings = std::map<std::string, std::string>;
AgentOptions to_agent_options(const Settings& settings);

/// To the logger "towline", until the interpreter exits.
void send_log_to_python();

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
