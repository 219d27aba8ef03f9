#include <towline/storage/layout/safetensors.hpp>
#include <towline/transport/agent.hpp>

#include "bindings.hpp"

namespace towline::python {
namespace {

void bind_storage(py::module_& module) {
  const py::class_<TensorSet> opaque(module, "TensorSet");
  module.def(
      "load",
      [](const std::string& path, const Location& location) {
        return load_safetensors(path, location);
      },
      Blocks());
  module.def(
      "save",
      [](const TensorSet& tensors, const std::string& path, std::optional<uint64_t> shard_size) {
        save_safetensors(tensors, path, shard_size);
      },
      Blocks());
  module.def("parse_bytes", parse_bytes);
  module.def("merge_regions", [](const std::vector<std::pair<uint64_t, uint64_t>>& pairs) {
    std::vector<Region> regions;
    regions.reserve(pairs.size());
    for (const auto& [start, size] : pairs) regions.push_back({start, size});
    py::list merged;
    for (const Region& region : merge_regions(std::move(regions))) {
      merged.append(py::make_tuple(region.start, region.size));
    }
    return merged;
  });
}

/// Waits for an event or a transfer. One that has ended is checked without releasing the GIL, since
/// that cost would show in a small transfer.
template <class Awaited>
void wait_for(const Awaited& awaited, std::optional<double> timeout) {
  const std::optional<Duration> limit = to_duration(timeout);
  awaited.done() ? awaited.outcome().check() : blocking([&] { awaited.wait(limit); });
}

void bind_events(py::module_& module) {
  constexpr const char* kWaitHelp =
      "Waits for the end, and raises the error if there was one. A timeout stops only the waiting.";
  py::class_<Event>(module, "Event", Handle(),
                    "An event that ends once, and that a transfer can wait for.")
      .def(py::init())
      .def(
          "set", [](const Event& event) { event.set(); }, Blocks(), "Ends the event successfully.")
      .def("done", &Event::done,
           "Returns whether the event has ended, with success or with an error.")
      .def("wait", wait_for<Event>, py::arg("timeout") = py::none(), kWaitHelp);
  // pybind11 finds a local class faster, which shows in a small transfer.
  py::class_<Transfer, Event>(module, "Transfer", Handle(), py::module_local(),
                              "A copy that is under way. If this object is dropped, the copy goes "
                              "on and keeps its tensors alive.")
      .def("wait", wait_for<Transfer>, py::arg("timeout") = py::none(), kWaitHelp)
      .def("request_stop", &Transfer::request_stop, Blocks(),
           "Stops the transfer as `cancel` does, but does not wait for it to end.")
      .def("cancel", &Transfer::cancel, Blocks(),
           "Stops the transfer, and returns once its tensors are safe to reuse.");
}

std::optional<Dims> to_rows(std::optional<std::string_view> packed) {
  return packed ? std::optional(to_dims(*packed)) : std::nullopt;
}

// Starts a read or a write. It also borrows the tensors, which spares a small transfer a second
// call from Python.
Transfer start(const Peer& peer, bool write, std::string grant, py::handle tensors,
               std::optional<PrepareOptions> chosen, std::optional<std::string> notice,
               std::optional<Event> after, std::optional<double> timeout) {
  // With `after`, the values may not have been written yet, so lazy ones cannot be evaluated now.
  TensorSet local = to_tensor_set(tensors, write && !after);
  PrepareOptions what = std::move(chosen).value_or(PrepareOptions{});
  TransferOptions options{std::move(what.remote_rows),
                          std::move(what.local_rows),
                          what.dim,
                          std::move(notice),
                          std::move(after),
                          to_duration(timeout),
                          what.urgent,
                          what.checksum};
  const WithoutGil scope;
  return (peer.*(write ? &Peer::write : &Peer::read))(std::move(grant), std::move(local),
                                                      std::move(options));
}

/// Starts a read or a write that has no options, which spares converting them.
///
/// A small one has often ended by the time that it returns, and making a Python object for it would
/// take a tenth of its time. So one object is used again whenever nobody else holds it, as the
/// tuple of Python's `zip` is. That object is never freed.
class PlainStarter {
 public:
  py::object operator()(const Peer& peer, bool write, std::string grant, py::handle tensors) const {
    Transfer transfer = start(peer, write, std::move(grant), tensors, {}, {}, {}, {});
    if (spare_.ref_count() > 1 || !transfer.done()) return py::cast(std::move(transfer));
    *in_spare_ = Transfer(transfer, {});  // This handle does not keep the agent alive.
    return py::reinterpret_borrow<py::object>(spare_);
  }

 private:
  py::handle spare_ = py::cast(Transfer(Event(), {})).release();
  Transfer* in_spare_ = spare_.cast<Transfer*>();
};

Prepared prepare(const Peer& peer, bool write, std::string grant, const TensorSet& tensors,
                 std::optional<PrepareOptions> what) {
  return (peer.*(write ? &Peer::prepare_write : &Peer::prepare_read))(
      std::move(grant), tensors, std::move(what).value_or(PrepareOptions{}));
}

void bind_prepared(py::module_& module) {
  py::class_<PrepareOptions>(module, "PrepareOptions")
      .def(py::init([](std::optional<std::string_view> remote_rows,
                       std::optional<std::string_view> local_rows, int64_t dim,
                       std::optional<bool> urgent, bool checksum) {
        return PrepareOptions{to_rows(remote_rows), to_rows(local_rows), dim, urgent, checksum};
      }));
  py::class_<Prepared>(module, "Prepared", Handle())
      .def(
          "run",
          [](const Prepared& prepared, std::optional<std::string> notice,
             std::optional<Event> after, std::optional<double> timeout) {
            return prepared.run({std::move(notice), std::move(after), to_duration(timeout)});
          },
          Blocks());
}

Agent make_agent(const Settings& settings) {
  return blocking([&] { return Agent(to_agent_options(settings)); });
}

}  // namespace

Dims to_dims(std::string_view packed) {
  Dims dims(packed.size() / sizeof(int64_t));
  packed.copy(reinterpret_cast<char*>(dims.data()), dims.size() * sizeof(int64_t));
  return dims;
}

AgentOptions to_agent_options(const Settings& settings) {
  AgentOptions options;
  for (const auto& [name, value] : settings) set_option(options, name, value);
  return options;
}

void bind_transport(py::module_& module) {
  bind_storage(module);
  bind_events(module);
  bind_prepared(module);
  py::class_<Grant>(module, "Grant", Handle()).def("revoke", &Grant::revoke, Blocks());
  py::class_<Peer>(module, "Peer", Handle(), py::module_local())
      .def_property_readonly("address", &Peer::address)
      .def_property_readonly("backend", &Peer::backend)
      .def_property_readonly("route", [](const Peer& peer) { return to_str(peer.route()); })
      .def("start", start)
      .def("start_plain", PlainStarter())
      .def("prepare", prepare, Blocks())
      .def("close", &Peer::close, Blocks());
  py::class_<Agent>(module, "Agent", Handle())
      .def(py::init(&make_agent))
      .def_property_readonly("address", &Agent::address)
      .def(
          "expose",
          [](const Agent& agent, std::string name, const TensorSet& tensors, bool writable) {
            Grant grant = agent.expose(std::move(name), tensors, writable);
            grant.keep();
            return grant;
          },
          Blocks())
      .def("connect", &Agent::connect, Blocks())
      .def("next_notice",
           [](const Agent& agent, std::optional<double> timeout) {
             return py::bytes(blocking([&] { return agent.next_notice(to_duration(timeout)); }));
           })
      .def("stats",
           [](const Agent& agent) {
             py::dict counts;
             const AgentStats stats = agent.stats();
             AgentStats::for_each([&](const char* name, uint64_t n) { counts[name] = n; }, stats);
             return counts;
           })
      .def("close", &Agent::close, Blocks());
}

}  // namespace towline::python
