#include <towline/engine/offload/blocks.hpp>
#include <towline/engine/pool/pool.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_pool(py::module_& module) {
  py::class_<VersionInfo>(module, "VersionInfo")
      .def_property_readonly("name", [](const VersionInfo& info) { return to_str(info.name); })
      .def_readonly("version", &VersionInfo::version)
      .def_readonly("tensors", &VersionInfo::tensors)
      .def_readonly("nbytes", &VersionInfo::nbytes);

  // Sources have only const members, so the casts that pybind11's holders need change nothing.
  py::class_<Source, std::shared_ptr<Source>>(module, "Source", Handle())
      .def(py::init([](const TensorSet& tensors) -> std::shared_ptr<Source> {
        return std::make_shared<HostSource>(tensors);
      }))
      .def("pull", py::overload_cast<Location>(&Source::pull, py::const_), Blocks());
  py::class_<Weights, Source, std::shared_ptr<Weights>>(module, "Weights", Handle())
      .def_property_readonly("info", [](const Weights& weights) { return weights.info(); });

  py::class_<Pool>(module, "Pool", Handle())
      .def(py::init([](std::string_view address, const Agent& agent) {
        return blocking([&] { return Pool(address, agent); });
      }))
      .def("peer", &Pool::peer, Blocks())
      .def("publish",
           py::overload_cast<const std::string&, const TensorSet&>(&Pool::publish, py::const_),
           Blocks())
      .def(
          "open",
          [](const Pool& pool, const std::string& name, std::optional<uint64_t> version) {
            return std::const_pointer_cast<Weights>(pool.open(name, version));
          },
          Blocks())
      .def("list", &Pool::list, Blocks())
      .def("remove", &Pool::remove, Blocks());

  module.def("find_blocks", [](const std::vector<std::pair<std::string, std::string>>& pairs) {
    std::vector<ModuleInfo> modules;
    modules.reserve(pairs.size());
    for (const auto& [path, type] : pairs) modules.push_back({path, type});
    return find_blocks(modules);
  });
}

}  // namespace towline::python
