#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include <towline/engine/reload/load_into.hpp>
#include <towline/engine/reload/reloader.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

py::dict progress_of(const Reloader& reloader) {
  using py::arg;
  const ReloadProgress progress = reloader.progress();
  return py::dict(
      arg("bytes_expected") = progress.bytes_expected, arg("bytes_loaded") = progress.bytes_loaded,
      arg("bytes_held") = progress.bytes_held, arg("peak_bytes_held") = progress.peak_bytes_held);
}

}  // namespace

void bind_reload(py::module_& module) {
  py::class_<LoadOptions>(module, "LoadOptions")
      .def("set_position",
           [](LoadOptions& options, const std::string& name, Dims origin, Dims whole) {
             options.recipes[name].position = {std::move(origin), std::move(whole)};
           })
      .def_readwrite("cast", &LoadOptions::cast)
      .def_readwrite("fan_out", &LoadOptions::fan_out)
      .def_readwrite("skip", &LoadOptions::skip)
      .def_readwrite("blocks", &LoadOptions::blocks)
      .def_readwrite("transform", &LoadOptions::transform)
      .def_readwrite("transform_key", &LoadOptions::transform_key);
  module.def("load_into", load_into, Blocks());
  module.def("read_into", read_into, Blocks());

  py::class_<Reloader>(module, "Reloader")
      .def(py::init([](const ModelState& model, bool staged, bool wait) {
        return std::make_unique<Reloader>(model, ReloadOptions{staged, wait});
      }))
      .def("reload", &Reloader::reload, Blocks())
      .def("progress", progress_of)
      .def("versions", &Reloader::versions)
      .def("version", &Reloader::version);
}

}  // namespace towline::python
