#include <towline/storage/tensor/torch_internals.hpp>

#include "bindings.hpp"

namespace towline::python {

py::str to_str(std::string_view raw) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(raw.data(), std::ssize(raw), "backslashreplace"));
}

void set_python_error(const Error& error) {
  const py::object type = py::module_::import("towline._common.errors")
                              .attr("for_code")(static_cast<int>(error.code()));
  py::set_error(type, to_str(error.what()));
}

namespace {

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    set_python_error(error);
  }
}

}  // namespace
}  // namespace towline::python

PYBIND11_MODULE(_core, module) {
  pybind11::register_local_exception_translator(towline::python::translate);
  towline::check_data_access();
  towline::python::send_log_to_python();
  towline::python::bind_transport(module);
  towline::python::bind_awaiting(module);
  towline::python::bind_devices(module);
  towline::python::bind_group(module);
  towline::python::bind_pool(module);
  towline::python::bind_guard(module);
  towline::python::bind_tensors(module);
  towline::python::bind_record(module);
  towline::python::bind_views(module);
  towline::python::bind_offload(module);
  towline::python::bind_reload(module);
  towline::python::bind_kv(module);
  towline::python::bind_store(module);
  towline::python::bind_vae(module);
}
