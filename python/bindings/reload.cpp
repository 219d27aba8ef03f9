#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include <towline/engine/reload/load_into.hpp>
#include <towline/engine/reload/reloader.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

using Cut = std::variant<std::tuple<int64_t, int64_t, int64_t>,
                         std::tuple<int64_t, int64_t, int64_t, std::optional<int64_t>>>;
using Excerpts = std::vector<std::pair<std::string, std::vector<Cut>>>;

void add_recipe(LoadOptions& options, const std::string& name, const Excerpts& parts, int64_t dim) {
  Recipe& recipe = options.recipes[name];
  recipe.dim = dim;
  for (const auto& [source, cuts] : parts) {
    Excerpt& excerpt = recipe.parts.emplace_back(Excerpt{source});
    for (const Cut& cut : cuts) {
      if (const auto* narrow = std::get_if<0>(&cut)) {
        excerpt.cuts.emplace_back(std::make_from_tuple<Excerpt::Narrow>(*narrow));
      } else {
        excerpt.cuts.emplace_back(std::make_from_tuple<Excerpt::Split>(std::get<1>(cut)));
      }
    }
  }
}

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
      .def(py::init())
      .def("add_recipe", add_recipe)
      .def("set_position",
           [](LoadOptions& options, const std::string& name, Dims origin, Dims whole) {
             options.recipes[name].position = {std::move(origin), std::move(whole)};
           })
      .def_readwrite("cast", &LoadOptions::cast)
      .def_readwrite("fan_out", &LoadOptions::fan_out)
      .def_readwrite("skip", &LoadOptions::skip)
      .def_readwrite("blocks", &LoadOptions::blocks)
      .def_readwrite("transform", &LoadOptions::transform);
  module.def("load_into", load_into, Blocks());

  py::class_<Reloader>(module, "Reloader")
      .def(py::init([](const ModelState& model, bool staged, bool wait) {
        return std::make_unique<Reloader>(model, ReloadOptions{staged, wait});
      }))
      .def("enter", &Reloader::enter, Blocks())
      .def("leave", &Reloader::leave)
      .def("reload", &Reloader::reload, Blocks())
      .def("progress", progress_of)
      .def("versions", &Reloader::versions)
      .def("version", &Reloader::version);
}

}  // namespace towline::python
