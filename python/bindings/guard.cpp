#include <pybind11/functional.h>

#include <towline/engine/model/guard_of.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

/// A request that lasts until `close`, or until the object is dropped. So Ctrl-C, which Python
/// raises between any two of its own steps, cannot leave one open.
class OpenRequest {
 public:
  OpenRequest(std::shared_ptr<ModelGuard> guard, ModelGuard::Depth depth, bool makes_deferred)
      : guard_(std::move(guard)) {
    const std::optional<ModelGuard::Ticket> nested = guard_->enter_nested(depth);
    ticket_ = nested ? *nested : blocking([&] { return guard_->enter(depth, makes_deferred); });
  }
  OpenRequest(const OpenRequest&) = delete;
  OpenRequest& operator=(const OpenRequest&) = delete;
  ~OpenRequest() { close(); }

  void close() {
    if (guard_) std::exchange(guard_, nullptr)->leave(ticket_);
  }

 private:
  std::shared_ptr<ModelGuard> guard_;
  ModelGuard::Ticket ticket_ = 0;
};

/// What a module's `__call__` runs, as one request: `compiled`, or else the usual `_call_impl`. It
/// is in C++ because a block of a streamed model may come here each time that it runs.
py::object call_module(const std::shared_ptr<ModelGuard>& guard, ModelGuard::Depth depth,
                       bool makes_deferred, const py::weakref& module, const py::object& compiled,
                       const py::args& arguments, const py::kwargs& keywords) {
  const OpenRequest request(guard, depth, makes_deferred);
  const py::object call = compiled.is_none() ? module().attr("_call_impl") : compiled;
  PyObject* result = PyObject_Call(call.ptr(), arguments.ptr(), keywords.ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

void between_requests(ModelGuard& guard, const std::function<void()>& body) {
  ModelGuard::Change change(guard);
  change.shut();
  body();
}

}  // namespace

void bind_guard(py::module_& module) {
  py::class_<ModelGuard, std::shared_ptr<ModelGuard>>(module, "ModelGuard")
      .def(py::init(&make_guard))
      .def("share_with", &ModelGuard::share_with, Blocks())
      .def("between_requests", between_requests, Blocks())
      .def("is_whole", [](ModelGuard& guard) { return guard.ledger()->verdict().ok(); })
      .def("mark_whole", [](ModelGuard& guard) { guard.ledger()->reset(0); });
  py::class_<OpenRequest>(module, "OpenRequest")
      .def(py::init<std::shared_ptr<ModelGuard>, ModelGuard::Depth, bool>())
      .def("close", &OpenRequest::close);
  module.def("call_module", call_module);
  module.def("guard_of", guard_of);
}

}  // namespace towline::python
