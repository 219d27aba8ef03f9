#include <torch/csrc/utils/pybind.h>

#include <towline/engine/pool/node.hpp>
#include <towline/engine/store/store.hpp>
#include <towline/storage/tensor/arena.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_store(py::module_& module) {
  py::class_<PoolNode>(module, "PoolNode", Handle())
      .def(py::init([](const Settings& settings, std::optional<uint64_t> capacity) {
        return blocking(
            [&] { return std::make_unique<PoolNode>(to_agent_options(settings), capacity); });
      }))
      .def_property_readonly("address", &PoolNode::address);
  py::class_<Store>(module, "Store", Handle())
      .def(py::init([](const Agent& agent, std::string name, std::vector<std::string> nodes) {
        return blocking([&] { return Store(agent, std::move(name), std::move(nodes)); });
      }))
      .def("put", &Store::put, Blocks())
      .def(
          "get",
          [](const Store& store, const std::vector<std::string>& keys, size_t column) {
            StoreBatch batch = store.get(keys, column);
            const Arena arena(std::move(batch.values), batch.adjacent);
            std::vector<at::Tensor> values;
            values.reserve(keys.size());
            for (const auto& [name, tensor] : arena.tensors()) values.push_back(tensor);
            return std::pair(std::move(values), std::move(batch.tags));
          },
          Blocks())
      .def("erase", &Store::erase, Blocks())
      .def("close", &Store::close, Blocks());
}

}  // namespace towline::python
