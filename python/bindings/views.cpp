#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/storages.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

/// Returns a number that identifies the tensor's storage. It is zero for a tensor with no storage
/// of its own, such as a sparse tensor or a wrapper subclass.
uintptr_t storage_id(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    return 0;
  }
  return reinterpret_cast<uintptr_t>(
      tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

/// Returns true if anything but these tensors holds one of their storages.
bool has_other_users(const std::vector<at::Tensor>& tensors) {
  std::unordered_map<uintptr_t, std::unordered_set<const c10::TensorImpl*>> users;
  for (const at::Tensor& tensor : tensors) {
    users[storage_id(tensor)].insert(tensor.unsafeGetTensorImpl());
  }
  users.erase(0);
  return std::ranges::any_of(users, [](const auto& entry) {
    return (*entry.second.begin())->unsafe_storage().use_count() > entry.second.size();
  });
}

/// Finds the tensors in `storages` that the program can still use. Each comes with a flag that is
/// true if it has a holder that the garbage collector cannot see, such as a running function or a
/// NumPy array.
std::vector<std::pair<py::object, bool>> find_views(const std::unordered_set<uintptr_t>& storages) {
  using Counts = std::unordered_map<PyObject*, Py_ssize_t>;
  const py::list objects = py::module_::import("gc").attr("get_objects")();
  Counts seen_references;
  for (const py::handle object : objects) {
    if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) &&
        storages.contains(storage_id(THPVariable_Unpack(object.ptr())))) {
      seen_references[object.ptr()] = 0;
    }
  }
  const visitproc count = [](PyObject* referent, void* counts) {
    auto& known = *static_cast<Counts*>(counts);
    if (const auto found = known.find(referent); found != known.end()) ++found->second;
    return 0;
  };
  for (const py::handle object : objects) {
    Py_TYPE(object.ptr())->tp_traverse(object.ptr(), count, &seen_references);
  }
  std::vector<std::pair<py::object, bool>> views;
  for (const auto& [view, seen] : seen_references) {
    // One reference is the list's. PyTorch keeps another for as long as C++ holds the tensor.
    const Py_ssize_t held =
        Py_REFCNT(view) - 1 - (THPVariable_Unpack(view).use_count() > 1 ? 1 : 0);
    if (held > 0 || seen > 0)
      views.emplace_back(py::reinterpret_borrow<py::object>(view), held > seen);
  }
  return views;
}

}  // namespace

void bind_views(py::module_& module) {
  module.def("storage_id", storage_id);
  module.def("is_borrowed",
             [](const at::Tensor& tensor) { return ResizeLock::is_locked(tensor.storage()); });
  module.def("has_other_users", has_other_users);
  module.def("find_views", find_views);
  module.def("rebind_view", rebind_view);
}

}  // namespace towline::python
