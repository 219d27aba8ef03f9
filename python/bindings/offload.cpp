#include <c10/core/GradMode.h>
#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include <towline/engine/offload/deferred_linear.hpp>
#include <towline/engine/offload/streamer.hpp>
#include <towline/engine/offload/training/backward.hpp>
#include <towline/engine/offload/training/host_copies.hpp>
#include <towline/storage/tensor/movable_storage.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

/// Runs `call` inside autograd, and turns Towline's errors into Python's. Autograd passes Python's
/// exceptions on, but would make a RuntimeError of any other.
void call_from_autograd(const std::function<void()>& call) {
  try {
    const InterruptScope interruptible(check_signals);
    call();
  } catch (const Error& error) {
    const py::gil_scoped_acquire held;
    set_python_error(error);
    throw py::error_already_set();
  }
}

/// Finds the tensors in what a module returns: in tuples, lists, dicts and dataclasses.
void collect_tensors(py::handle value, std::vector<at::Tensor>& found, int depth = 0) {
  constexpr int kDeepest = 8;  // A container may hold itself.
  if (THPVariable_Check(value.ptr())) {
    found.push_back(THPVariable_Unpack(value.ptr()));
  } else if (value.is_none() || depth == kDeepest) {
    return;
  } else if (py::isinstance<py::tuple>(value) || py::isinstance<py::list>(value)) {
    for (const py::handle item : value) collect_tensors(item, found, depth + 1);
  } else if (py::isinstance<py::dict>(value)) {
    for (const auto [key, item] : py::reinterpret_borrow<py::dict>(value)) {
      collect_tensors(item, found, depth + 1);
    }
  } else if (py::hasattr(value, "__dataclass_fields__")) {
    for (const py::handle field : value.attr("__dataclass_fields__")) {
      collect_tensors(py::getattr(value, field, py::none()), found, depth + 1);
    }
  }
}

/// Returns a block's forward pre-hook and forward hook, which run no Python. They keep `owner`
/// alive, and with it the streamer.
py::tuple block_hooks(Streamer& streamer, size_t block, const py::object& owner) {
  // NOLINTBEGIN(bugprone-exception-escape): moving a closure copies `owner`, under the GIL.
  const auto before = [owner, &streamer, block](py::handle /*module*/, py::handle /*arguments*/) {
    blocking([&] { streamer.enter(block); });
  };
  const auto after = [owner, &streamer, block](py::handle /*module*/, py::handle /*arguments*/,
                                               py::handle result) {
    std::vector<at::Tensor> outputs;
    if (c10::GradMode::is_enabled()) collect_tensors(result, outputs);
    blocking([&] { streamer.leave(block, outputs); });
  };
  // NOLINTEND(bugprone-exception-escape)
  return py::make_tuple(py::cpp_function(before), py::cpp_function(after));
}

py::object call_read_only(const py::object& function, const py::args& arguments) {
  py::object result;
  MovableStorage::call_read_only([&] { result = function(*arguments); });
  return result;
}

using PreparedUpdate = std::pair<std::shared_ptr<Source>, std::function<void()>>;

void update(Streamer& streamer, const std::function<PreparedUpdate()>& prepare) {
  streamer.update_with([prepare] {
    auto [blocks, load_rest] = prepare();
    return Streamer::Update{std::move(blocks), std::move(load_rest)};
  });
}

py::dict to_dict(const BlockStats& stats) {
  using py::arg;
  return py::dict(arg("runs") = stats.runs, arg("fetches") = stats.fetches,
                  arg("bytes_fetched") = stats.bytes_fetched,
                  arg("bytes_written_back") = stats.bytes_written_back,
                  arg("transfer_seconds") = to_seconds(stats.transfer_time),
                  arg("compute_seconds") = to_seconds(stats.compute_time),
                  arg("stall_seconds") = to_seconds(stats.stall_time),
                  arg("deferred_seconds") = to_seconds(stats.deferred_time));
}

py::dict stats_of(const Streamer& streamer) {
  const Streamer::Stats stats = blocking([&] { return streamer.stats(); });
  py::dict by_block;
  for (size_t block = 0; block < stats.blocks.size(); ++block) {
    const py::dict each = to_dict(stats.blocks[block]);
    each["streamed"] = bool{stats.streamed[block]};
    by_block[to_str(streamer.blocks()[block])] = each;
  }
  using py::arg;
  return py::dict(
      arg("blocks") = stats.blocks.size(), arg("slots") = stats.slots,
      arg("slot_bytes") = stats.slot_bytes, arg("resident_bytes") = stats.resident_bytes,
      arg("host_bytes") = stats.host_bytes, **to_dict(stats), arg("by_block") = by_block);
}

void bind_options(py::module_& module) {
  using Options = OffloadOptions;
  py::class_<Options::Publication>(module, "Publication", Handle())
      .def(py::init<Pool, std::string>());
  py::class_<Options>(module, "OffloadOptions", Handle())
      .def(py::init([] { return Options{.around_backward = call_from_autograd}; }))
      .def_property(
          "source", nullptr,
          [](Options& options, const std::shared_ptr<Source>& source) { options.source = source; })
      .def_readwrite("prefetch", &Options::prefetch)
      .def_readwrite("blocks", &Options::blocks)
      .def_readwrite("resident", &Options::resident)
      .def_readwrite("device", &Options::device)
      .def_readwrite("budget", &Options::budget)
      .def_readwrite("host_budget", &Options::host_budget)
      .def_readwrite("publish", &Options::publish)
      .def_readwrite("group", &Options::group)
      .def_readwrite("all_gather", &Options::all_gather)
      .def_readwrite("init", &Options::init)
      .def_readwrite("transform", &Options::transform)
      .def_readwrite("adjacent", &Options::adjacent)
      .def_readwrite("deferred", &Options::deferred);
}

void bind_streamer(py::module_& module) {
  py::class_<Streamer>(module, "Streamer", Handle())
      .def(py::init([](const ModelState& model, const OffloadOptions& options) {
        return blocking([&] { return Streamer(model, options); });
      }))
      .def("block_hooks", block_hooks)
      .def("update", update, Blocks())
      .def(
          "has_source", [](const Streamer& streamer) { return streamer.source() != nullptr; },
          Blocks())
      .def("version", &Streamer::version, Blocks())
      .def("keep_resident", &Streamer::keep_resident, Blocks())
      .def("copy_values", &Streamer::copy_values, Blocks())
      .def("stats", stats_of)
      .def(
          "save_trace",
          [](const Streamer& streamer, const std::string& path) { streamer.save_trace(path); },
          Blocks())
      .def("detach", [](Streamer& streamer, bool restore) {
        return to_str(blocking([&] { return streamer.detach(restore).message(); }));
      });
}

void bind_deferral(py::module_& module) {
  py::class_<WorkQueue, std::shared_ptr<WorkQueue>>(module, "WorkQueue", Handle())
      .def(py::init<size_t, bool>())
      .def("put", &WorkQueue::put, Blocks())
      .def("run_next", &WorkQueue::run_next, Blocks())
      .def("drain", &WorkQueue::drain, Blocks())
      .def("size", &WorkQueue::size)
      .def_property("enabled", &WorkQueue::enabled, &WorkQueue::set_enabled);
  module.def("deferred_linear", deferred_linear, Blocks());
}

/// Returns true if every hook that follows the accumulation of the leaf's gradient is a HostCopies.
/// Autograd's threads call it without the GIL.
bool only_moves_gradient(const at::Tensor& leaf) {
  const py::gil_scoped_acquire held;
  const py::object hooks = py::cast(leaf).attr("_post_accumulate_grad_hooks");
  if (hooks.is_none()) return false;  // The hook was set from C++.
  const py::list all(hooks.attr("values")());
  return std::all_of(all.begin(), all.end(),
                     [](py::handle hook) { return py::isinstance<HostCopies>(hook); });
}

void bind_host_copies(py::module_& module) {
  py::class_<HostCopies, std::shared_ptr<HostCopies>>(module, "HostCopies", Handle())
      .def(py::init())
      .def("__call__", &HostCopies::move_gradient, Blocks())
      .def("views", &HostCopies::views, Blocks());
  module.def("is_in_host_memory", is_in_host_memory, Blocks());
  recognise_own_hooks(only_moves_gradient);
}

}  // namespace

void bind_offload(py::module_& module) {
  module.def("is_streamed", is_movable);
  module.def("call_read_only", call_read_only);
  module.def("watch_alias", watch_alias);
  module.def("note_external_view", note_external_view);
  module.def("awaits_gradient", awaits_gradient);
  bind_deferral(module);
  bind_host_copies(module);
  bind_options(module);
  bind_streamer(module);
}

}  // namespace towline::python
