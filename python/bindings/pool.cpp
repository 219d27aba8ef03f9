#include <pybind11/functional.h>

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
  py::dict tags;
  for (const auto& [key, value] : info.tags) tags[to_str(key)] = to_str(value);
  return py::dict(arg("name") = to_str(info.name), arg("version") = info.version,
                  arg("tensors") = info.tensors, arg("nbytes") = info.nbytes,
                  arg("replicas") = info.replicas, arg("live_replicas") = info.live_replicas,
                  arg("durable") = info.durable, arg("tags") = tags);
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

using StatedPositions = std::map<std::string, std::pair<Dims, Dims>>;

Positions to_positions(const StatedPositions& stated) {
  Positions positions;
  for (const auto& [tensor, where] : stated) positions[tensor] = {where.first, where.second};
  return positions;
}

/// A tensor's name, dtype and shape, and the index of the first tensor that it is tied to.
using TensorSpec = std::tuple<std::string, std::string, Dims, size_t>;

std::shared_ptr<const Layout> to_layout(const std::vector<TensorSpec>& specs) {
  std::vector<Layout::Entry> entries;
  uint64_t end = 0;
  for (const auto& [name, dtype, shape, first] : specs) {
    const uint64_t offset = first < entries.size() ? entries[first].view.offset : end;
    entries.push_back({name, View::contiguous(DType::named(dtype), shape, offset)});
    end = std::max(end, align_up(entries.back().view.region().end(), kAlignment));
  }
  return std::make_shared<const Layout>(std::move(entries));
}

/// Publishes the parts that `next_part` returns, until it returns `None`.
uint64_t publish_parts(const Pool& pool, const std::string& name, const py::function& next_part,
                       const std::optional<std::vector<TensorSpec>>& specs,
                       const StatedPositions& positions, bool on_device, const Group* group,
                       const PublishOptions& options) {
  using Part = std::optional<std::pair<TensorSet, StatedPositions>>;
  const auto take_part = [&] {
    const py::gil_scoped_acquire gil;
    return next_part().cast<Part>();
  };
  const auto write_all = [&](const Pool::Parts::WriteShards& write) {
    while (const Part part = take_part()) write(part->first, to_positions(part->second));
  };
  const Pool::Parts parts{write_all, specs ? to_layout(*specs) : nullptr, to_positions(positions),
                          on_device};
  return pool.publish(name, parts, group, options).version;
}

}  // namespace

void bind_pool(py::module_& module) {
  py::class_<PublishOptions>(module, "PublishOptions", Handle())
      .def(py::init([](std::optional<uint64_t> replicas, std::optional<uint64_t> keep, bool durable,
                       bool delta, Texts tags, std::shared_ptr<Weights> base) {
        return PublishOptions{.replicas = replicas.value_or(1),
                              .keep = keep,
                              .durable = durable,
                              .spare_copy = !replicas,
                              .delta = delta,
                              .tags = std::move(tags),
                              .base = std::move(base)};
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
             const StatedPositions& positions, const Group& group, const PublishOptions& options) {
            return pool.publish(name, shards, to_positions(positions), group, options).version;
          },
          Blocks())
      .def("publish_parts", publish_parts, Blocks())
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
