#include <towline/engine/file_source.hpp>
#include <towline/engine/offload/blocks.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/transport/reader_token.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

using Texts = std::map<std::string, std::string>;

/// Calls `get` on the version or the checkpoint that `source` reads. Other kinds of source have no
/// files or metadata, and give an empty map.
template <class Get>
Texts beside_tensors(const Source& source, Get get) {
  if (const auto* weights = dynamic_cast<const Weights*>(&source)) return get(*weights);
  const auto* files = dynamic_cast<const FileSource*>(&source);
  return files != nullptr ? get(files->checkpoint()) : Texts();
}

py::dict files_of(const Source& source) {
  const auto get = [](const auto& holder) { return blocking([&] { return holder.files(); }); };
  py::dict files;
  for (const auto& [name, contents] : beside_tensors(source, get)) {
    files[to_str(name)] = py::bytes(contents);
  }
  return files;
}

Texts metadata_of(const Source& source) {
  return beside_tensors(source, [](const auto& holder) -> Texts { return holder.metadata(); });
}

py::dict fields_of(const VersionInfo& info) {
  using py::arg;
  return py::dict(arg("name") = to_str(info.name), arg("version") = info.version,
                  arg("tensors") = info.tensors, arg("nbytes") = info.nbytes,
                  arg("replicas") = info.replicas, arg("live_replicas") = info.live_replicas,
                  arg("durable") = info.durable);
}

py::dict fields_of(const NodeInfo& info) {
  using py::arg;
  return py::dict(arg("address") = to_str(info.address), arg("capacity") = info.capacity,
                  arg("used") = info.used, arg("reclaimable") = info.reclaimable,
                  arg("disk_capacity") = info.disk_capacity, arg("disk_used") = info.disk_used,
                  arg("repairing") = info.repairing, arg("draining") = info.draining);
}

template <class Query>
py::list list_fields(Query query) {
  py::list listed;
  for (const auto& info : blocking(query)) listed.append(fields_of(info));
  return listed;
}

}  // namespace

void bind_pool(py::module_& module) {
  py::class_<PublishOptions>(module, "PublishOptions")
      .def(py::init(
          [](std::optional<uint64_t> replicas, std::optional<uint64_t> keep, bool durable) {
            return PublishOptions{.replicas = replicas.value_or(1),
                                  .keep = keep,
                                  .durable = durable,
                                  .spare_copy = !replicas};
          }));
  module.def("reader_token", [](const Agent& agent) { return reader_token(agent.options()); });

  // Sources have only const members, so the casts that pybind11's holders need change nothing.
  py::class_<Source, std::shared_ptr<Source>>(module, "Source", Handle())
      .def(py::init([](const TensorSet& tensors) -> std::shared_ptr<Source> {
        return std::make_shared<LocalSource>(tensors);
      }))
      .def_static(
          "open",
          [](const std::string& path, const std::string& variant) -> std::shared_ptr<Source> {
            return std::make_shared<FileSource>(Checkpoint(path, variant));
          },
          Blocks())
      .def("files", files_of)
      .def("metadata", metadata_of, Blocks())
      .def("describe", [](const Source& source) { return to_str(source.describe()); })
      .def("entries",
           [](const Source& source) {
             py::list entries;
             for (const auto& [name, view] : source.layout().entries()) {
               entries.append(py::make_tuple(to_str(name), view.dtype.name(),
                                             py::tuple(py::cast(view.shape)),
                                             py::tuple(py::cast(view.strides)), view.offset));
             }
             return entries;
           })
      .def(
          "read",
          [](const Source& source, const TensorSet& into) { source.read(into, {}).finish(); },
          Blocks())
      .def("pull", py::overload_cast<Location>(&Source::pull, py::const_), Blocks());
  py::class_<Weights, Source, std::shared_ptr<Weights>>(module, "Weights", Handle())
      .def_property_readonly("info",
                             [](const Weights& weights) { return fields_of(weights.info()); })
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
          [](const Pool& pool, const std::string& name, const TensorSet& tensors,
             const PublishOptions& options) {
            return pool.publish(name, tensors, options).version;
          },
          Blocks())
      .def(
          "publish_shards",
          [](const Pool& pool, const std::string& name, const TensorSet& shards,
             const std::map<std::string, std::pair<Dims, Dims>>& stated, const Group& group,
             const PublishOptions& options) {
            Positions positions;
            for (const auto& [tensor, where] : stated)
              positions[tensor] = {where.first, where.second};
            return pool.publish(name, shards, positions, group, options).version;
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
      .def("list", [](const Pool& pool) { return list_fields([&] { return pool.list(); }); })
      .def("nodes", [](const Pool& pool) { return list_fields([&] { return pool.nodes(); }); })
      .def("close", &Pool::close, Blocks())
      .def("remove",
           [](const Pool& pool, const std::string& name, std::optional<uint64_t> version) {
             return list_fields([&] { return pool.remove(name, version); });
           });

  module.def("find_blocks", [](const std::vector<std::pair<std::string, std::string>>& pairs) {
    std::vector<ModuleInfo> modules;
    modules.reserve(pairs.size());
    for (const auto& [path, type] : pairs) modules.push_back({path, type});
    return find_blocks(modules);
  });
}

}  // namespace towline::python
