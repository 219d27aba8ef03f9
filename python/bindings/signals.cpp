#include "bindings.hpp"

namespace towline::python {
namespace {

/// The exception that a Python signal handler raised, such as KeyboardInterrupt.
class RaisedBySignal final : public py::error_already_set, public Interruption {
 public:
  void postpone() const override {
    const auto raise = [](void* kept) {
      std::unique_ptr<RaisedBySignal>(static_cast<RaisedBySignal*>(kept))->restore();
      return -1;
    };
    auto* const kept = new RaisedBySignal(*this);          // NOLINT(*-owning-memory)
    if (Py_AddPendingCall(raise, kept) != 0) delete kept;  // NOLINT(*-owning-memory)
  }
};

}  // namespace

void check_signals() {
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) throw RaisedBySignal();
}

}  // namespace towline::python
