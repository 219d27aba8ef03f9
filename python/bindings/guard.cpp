#include <towline/engine/model/guard_of.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

/// A request that lasts until `close`, or until the object is dropped. Python may raise
/// KeyboardInterrupt between any two bytecodes, and the destructor keeps that from leaving a
/// request open.
class OpenRequest {
 public:
  OpenRequest(std::shared_ptr<ModelGuard> guard, ModelGuard::Depth depth, bool makes_deferred)
      : guard_(std::move(guard)) {
    const std::optional<ModelGuard::Ticket> nested = guard_->enter_nested(depth);
    ticket_ = nested ? *nested : blocking([&] { return guard_->enter(depth, makes_deferred); });
  }
  /// Joins a request that is under way.
  OpenRequest(std::shared_ptr<ModelGuard> guard, ModelGuard::Depth depth)
      : guard_(std::move(guard)), ticket_(guard_->join(depth)) {}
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

/// Runs a module's call as one request. It calls `compiled`, or the module's `_call_impl` if that
/// is None. This is in C++ because a block of a streamed model may come here each time that it
/// runs.
py::object call_module(const std::shared_ptr<ModelGuard>& guard, ModelGuard::Depth depth,
                       bool makes_deferred, const py::weakref& module, const py::object& compiled,
                       const py::args& arguments, const py::kwargs& keywords) {
  const OpenRequest request(guard, depth, makes_deferred);
  const py::object call = compiled.is_none() ? module().attr("_call_impl") : compiled;
  PyObject* result = PyObject_Call(call.ptr(), arguments.ptr(), keywords.ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

/// Keeps requests and other changes out of a model until `close`.
class Pause {
 public:
  explicit Pause(std::shared_ptr<ModelGuard> guard) : guard_(std::move(guard)) {
    blocking([&] { change_.emplace(*guard_).shut(); });
  }

  void close() { change_.reset(); }

 private:
  std::shared_ptr<ModelGuard> guard_;
  std::optional<ModelGuard::ChangeScope> change_;
};

}  // namespace

void bind_guard(py::module_& module) {
  py::class_<ModelGuard, std::shared_ptr<ModelGuard>>(module, "ModelGuard")
      .def(py::init(&make_guard))
      .def("share_with", &ModelGuard::share_with, Blocks())
      .def("is_changed_by_this_thread", &ModelGuard::is_changed_by_this_thread)
      .def("is_whole", [](ModelGuard& guard) { return guard.ledger()->verdict().ok(); })
      .def("mark_whole", [](ModelGuard& guard) { guard.ledger()->reset(0); });
  py::class_<OpenRequest>(module, "OpenRequest")
      .def(py::init<std::shared_ptr<ModelGuard>, ModelGuard::Depth, bool>())
      .def_static("joining",
                  [](std::shared_ptr<ModelGuard> guard, ModelGuard::Depth depth) {
                    return std::make_unique<OpenRequest>(std::move(guard), depth);
                  })
      .def("close", &OpenRequest::close);
  py::class_<Pause>(module, "Pause")
      .def(py::init<std::shared_ptr<ModelGuard>>())
      .def("close", &Pause::close);
  module.def("call_module", call_module);
  module.def("guard_of", guard_of);
}

}  // namespace towline::python
