#include <pybind11/functional.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <towline/engine/model/model_guard.hpp>
#include <towline/engine/offload/initializer.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/cat.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

/// Returns a tensor's name as a view into `key`, which must outlive the result.
std::string_view to_name(py::handle key) {
  Py_ssize_t size = 0;
  const char* name =
      PyUnicode_Check(key.ptr()) ? PyUnicode_AsUTF8AndSize(key.ptr(), &size) : nullptr;
  if (name != nullptr) return {name, static_cast<size_t>(size)};
  PyErr_Clear();
  throw InvalidArgumentError("a tensor's name must be text, not ", std::string(py::repr(key)));
}

/// Returns references to the mapping's tensors. They are valid until the mapping is changed.
std::vector<TensorRef> refer_to(const py::dict& mapping) {
  std::vector<TensorRef> tensors;
  tensors.reserve(mapping.size());
  for (const auto& [key, value] : mapping) {
    const std::string_view name = to_name(key);
    if (!PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
      throw InvalidArgumentError(quote(name), " is a ", Py_TYPE(value.ptr())->tp_name,
                                 ", not a tensor");
    }
    tensors.push_back({name, &THPVariable_Unpack(value.ptr())});
  }
  return tensors;
}

NamedTensors to_tensors(const py::dict& mapping) {
  NamedTensors tensors;
  tensors.reserve(mapping.size());
  for (const auto& [name, tensor] : refer_to(mapping)) tensors.emplace_back(name, *tensor);
  return tensors;
}

/// Wraps `function`, so that its tensors are converted with the GIL held and it runs without it.
template <class Function>
auto on_tensors(Function function) {
  return [function](const py::dict& mapping, std::optional<Location> location,
                    const Adjacent& adjacent) {
    const NamedTensors tensors = to_tensors(mapping);
    return blocking([&] { return function(tensors, location, adjacent); });
  };
}

Arena empty_arena(const std::vector<std::tuple<py::object, py::object, Dims>>& triples,
                  const Location& location, const Adjacent& adjacent) {
  std::vector<Arena::Spec> specs;
  for (const auto& [name, dtype, shape] : triples) {
    if (!THPDtype_Check(dtype.ptr())) throw InvalidArgumentError("a dtype must be a torch.dtype");
    specs.push_back(
        {std::string(to_name(name)), reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type, shape});
  }
  return blocking([&] { return Arena::empty(specs, location, adjacent); });
}

}  // namespace

TensorSet to_tensor_set(py::handle tensors, bool values_only) {
  if (!PyDict_Check(tensors.ptr())) return tensors.cast<TensorSet>();
  const auto mapping = py::reinterpret_borrow<py::dict>(tensors);
  const std::vector<TensorRef> references = refer_to(mapping);
  const auto tensor_of = [](const TensorRef& each) -> const at::Tensor& { return *each.tensor; };
  if (values_only && std::ranges::any_of(references, is_lazy, tensor_of)) {
    return borrow(resolved(to_tensors(mapping)));
  }
  return borrow(references);
}

void bind_tensors(py::module_& module) {
  module.def("borrow", [](py::handle tensors) { return to_tensor_set(tensors, false); });
  module.def("borrow_values", [](py::handle tensors) { return to_tensor_set(tensors, true); });
  module.def("int64_bytes", [](const at::Tensor& tensor) {
    return py::bytes(reinterpret_cast<const char*>(tensor.const_data_ptr<int64_t>()),
                     tensor.nbytes());
  });
  module.def(
      "cat",
      [](const std::vector<at::Tensor>& tensors, int64_t dim, std::optional<bool> copy) {
        using enum Copying;
        return towline::cat(tensors, dim, !copy ? kIfNeeded : *copy ? kAlways : kNever);
      },
      Blocks());
  py::class_<Arena>(module, "Arena")
      .def(py::init<TensorSet>())
      .def_static("pack", on_tensors(Arena::pack))
      .def_static("adopt", on_tensors(Arena::adopt))
      .def_static("empty", empty_arena)
      .def("tensor_set", [](const Arena& arena) { return TensorSet(arena); })
      .def("tensors",
           [](const Arena& arena) {
             py::dict tensors;
             for (const auto& [name, tensor] : arena.tensors()) tensors[to_str(name)] = tensor;
             return tensors;
           })
      .def_property_readonly("nbytes", &Arena::nbytes)
      .def_property_readonly("regions", [](const Arena& arena) {
        py::list regions;
        for (const Region& region : arena.regions()) {
          regions.append(py::make_tuple(region.start, region.size));
        }
        return regions;
      });
  py::class_<ModelState>(module, "ModelState")
      .def(py::init([](const py::dict& parameters, const py::dict& buffers, const py::dict& unsaved,
                       bool matched, std::shared_ptr<ModelGuard> guard) {
        return ModelState{.parameters = to_tensors(parameters),
                          .buffers = to_tensors(buffers),
                          .unsaved = to_tensors(unsaved),
                          .matched = matched,
                          .guard = std::move(guard)};
      }));
  py::class_<Initializer>(module, "Initializer")
      .def(py::init<std::function<void(const std::string&)>, uint64_t>());
  module.def("initialize", initialize, Blocks());
}

}  // namespace towline::python
