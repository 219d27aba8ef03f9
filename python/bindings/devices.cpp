#include <torch/csrc/Stream.h>
#include <torch/csrc/utils/pybind.h>

#include <towline/storage/tensor/devices.hpp>
#include <towline/transport/event.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

std::shared_ptr<Stream> stream_from(py::handle given) {
  if (given.is_none()) {
    const py::object current =
        py::module_::import("towline._common.arguments").attr("device")("cuda");
    return to_device(current.cast<c10::Device>())->current_stream();
  }
  if (!THPStream_Check(given.ptr())) {
    throw InvalidArgumentError("expected a torch.cuda.Stream, not ", Py_TYPE(given.ptr())->tp_name);
  }
  return to_stream(given.cast<c10::Stream>());
}

Location locate(c10::Device device, bool pinned, bool shared) {
  const Sharing sharing = shared ? Sharing::kShared : Sharing::kPrivate;
  Device* found = to_device(device);
  if (found == nullptr) return sharing;
  return pinned ? Location::pinned(*found, sharing) : Location::on(found);
}

}  // namespace

void bind_devices(py::module_& module) {
  py::class_<Location>(module, "Location").def(py::init(&locate));
  py::reinterpret_borrow<py::class_<Event>>(module.attr("Event"))
      .def_static(
          "record", [](py::handle stream) { return Event::record(*stream_from(stream)); },
          py::arg("stream") = py::none(),
          "Returns an event that ends when the CUDA stream, by default the current one, has done "
          "the work that it has now.")
      .def(
          "wait_on",
          [](const Event& event, py::handle stream, std::optional<double> timeout) {
            const std::shared_ptr<Stream> waiter = stream_from(stream);
            blocking([&] { event.wait_on(*waiter, to_duration(timeout)); });
          },
          py::arg("stream") = py::none(), py::arg("timeout") = py::none(),
          "Makes the stream's later work wait for the event. This thread waits only for work that "
          "no GPU has been given yet, such as bytes that are still on the network.");
}

}  // namespace towline::python
