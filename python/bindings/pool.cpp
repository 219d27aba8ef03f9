#include <towline/engine/offload/blocks.hpp>
#include <towline/engine/pool/pool.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_pool(py::module_& module) {
  py::class_<VersionInfo>(module, "VersionInfo")
      .def_property_readonly("name", [](const VersionInfo& info) { return to_str(info.name); })
      .def_readonly("version", &VersionInfo::version)
      .def_readonly("tensors", &VersionInfo::tensors)
      .def_readonly("nbytes", &VersionInfo::nbytes)
      .def_readonly("replicas", &VersionInfo::replicas)
      .def_readonly("live_replicas", &VersionInfo::live_replicas);
  py::class_<NodeInfo>(module, "NodeInfo")
      .def_property_readonly("address", [](const NodeInfo& info) { return to_str(info.address); })
      .def_readonly("capacity", &NodeInfo::capacity)
      .def_readonly("used", &NodeInfo::used);

  // Sources have only const members, so the casts that pybind11's holders need change nothing.
  py::class_<Source, std::shared_ptr<Source>>(module, "Source", Handle())
      .def(py::init([](const TensorSet& tensors) -> std::shared_ptr<Source> {
        return std::make_shared<LocalSource>(tensors);
      }))
      .def("specs",
           [](const Source& source) {
             py::list specs;
             for (const auto& [name, view] : source.layout().entries()) {
               specs.append(py::make_tuple(to_str(name), view.dtype.name(), view.shape));
             }
             return specs;
           })
      .def(
          "read",
          [](const Source& source, const TensorSet& into) { source.read(into, {}).finish(); },
          Blocks())
      .def("pull", py::overload_cast<Location>(&Source::pull, py::const_), Blocks());
  py::class_<Weights, Source, std::shared_ptr<Weights>>(module, "Weights", Handle())
      .def_property_readonly("info", [](const Weights& weights) { return weights.info(); })
      .def("map", &Weights::map, Blocks())
      .def(
          "fan_out",
          [](const Weights& weights) {
            return std::const_pointer_cast<Source>(weights.fan_out(weights.layout()));
          },
          Blocks());

  py::class_<Pool>(module, "Pool", Handle())
      .def(py::init([](std::string_view address, const Agent& agent) {
        return blocking([&] { return Pool(address, agent); });
      }))
      .def("peer", &Pool::peer, Blocks())
      .def(
          "publish",
          [](const Pool& pool, const std::string& name, const TensorSet& tensors, uint64_t replicas,
             std::optional<uint64_t> keep) {
            return pool.publish(name, tensors, {replicas, keep});
          },
          Blocks())
      .def(
          "publish_shards",
          [](const Pool& pool, const std::string& name, const TensorSet& shards,
             const std::map<std::string, std::pair<Dims, Dims>>& stated, const Group& group,
             uint64_t replicas, std::optional<uint64_t> keep) {
            Positions positions;
            for (const auto& [tensor, where] : stated)
              positions[tensor] = {where.first, where.second};
            return pool.publish(name, shards, positions, group, {replicas, keep});
          },
          Blocks())
      .def(
          "wait",
          [](const Pool& pool, const std::string& name, uint64_t after,
             std::optional<double> timeout) {
            return std::const_pointer_cast<Weights>(pool.wait(name, after, to_duration(timeout)));
          },
          Blocks())
      .def(
          "open",
          [](const Pool& pool, const std::string& name, std::optional<uint64_t> version) {
            return std::const_pointer_cast<Weights>(pool.open(name, version));
          },
          Blocks())
      .def("list", &Pool::list, Blocks())
      .def("nodes", &Pool::nodes, Blocks())
      .def("close", &Pool::close, Blocks())
      .def("remove", &Pool::remove, Blocks());

  module.def("find_blocks", [](const std::vector<std::pair<std::string, std::string>>& pairs) {
    std::vector<ModuleInfo> modules;
    modules.reserve(pairs.size());
    for (const auto& [path, type] : pairs) modules.push_back({path, type});
    return find_blocks(modules);
  });
}

}  // namespace towline::python
