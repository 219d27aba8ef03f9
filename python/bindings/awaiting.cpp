#include <sys/eventfd.h>

#include <cerrno>
#include <list>
#include <mutex>

#include <towline/common/descriptor.hpp>
#include <towline/transport/event.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

/// Tells an event loop which events have ended, through a descriptor that becomes readable. The
/// threads that end the events need neither the GIL nor memory for that.
class EndedEvents {
 public:
  EndedEvents() {
    shared_->readable = Descriptor(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!shared_->readable) throw_errno(errno, "cannot make a descriptor for awaiting events");
  }

  int descriptor() const { return shared_->readable.get(); }

  /// Has `take` return `key` once the event has ended.
  void watch(const Event& event, uint64_t key) const {
    event.on_end([weak = std::weak_ptr(shared_), entry = Keys{key}](const Status&) mutable {
      const auto shared = weak.lock();
      if (!shared) return;
      const std::scoped_lock lock(shared->mutex);
      shared->keys.splice(shared->keys.end(), entry);
      ::eventfd_write(shared->readable.get(), 1);
    });
  }

  std::list<uint64_t> take() const {
    const std::scoped_lock lock(shared_->mutex);
    eventfd_t count = 0;
    ::eventfd_read(shared_->readable.get(), &count);
    return std::exchange(shared_->keys, {});
  }

 private:
  using Keys = std::list<uint64_t>;
  struct EndedKeys {
    Descriptor readable;
    std::mutex mutex;
    Keys keys;
  };

  std::shared_ptr<EndedKeys> shared_ = std::make_shared<EndedKeys>();
};

/// Calls `work`, whose waits in Towline raise CancelledError once `stop` has ended.
py::object call_until(const Event& stop, const py::function& work) {
  const InterruptScope stoppable([&] {
    if (stop.done()) throw CancelledError("the task that awaited this call was cancelled");
  });
  return work();
}

}  // namespace

void bind_awaiting(py::module_& module) {
  py::class_<EndedEvents>(module, "EndedEvents")
      .def(py::init())
      .def("fileno", &EndedEvents::descriptor)
      .def("watch", &EndedEvents::watch)
      .def("take", &EndedEvents::take);
  module.def("call_until", call_until);
}

}  // namespace towline::python
