#include <towline/engine/kv/cache.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_kv(py::module_& module) {
  py::class_<KvOffer, Event>(module, "KvOffer", Handle(),
                             "Pages that are lent. Once it has ended, they may be reused.")
      .def_property_readonly("ticket", &KvOffer::ticket, "For decode: a short line of text.")
      .def("announce", &KvOffer::announce, py::arg("layer"), py::arg("after") = py::none(),
           Blocks(),
           "Lets a layer be read, after `after` and the work that the current stream has now.")
      .def("cancel", &KvOffer::cancel, Blocks(), "Takes the pages back at once.");
  py::class_<KvPull, Transfer>(module, "KvPull", Handle(), "The filling of a request's pages.")
      .def(
          "layer", [](const KvPull& pull, size_t index) { return pull.layer(index); },
          py::arg("index"), "The event of that layer's being in place.")
      .def("request_stop", &KvPull::request_stop, Blocks(), "As `cancel`, but does not wait.")
      .def("failed_pages", &KvPull::failed_pages,
           "Once it has failed, the pages that it was to write; otherwise none.");
  py::class_<KvCache>(module, "KvCache", Handle())
      .def(py::init([](const Agent& agent, const TensorSet& layers, std::string layout,
                       size_t tensors_per_layer, int64_t rank, int64_t ranks,
                       std::optional<int64_t> heads) {
        const KvCacheOptions options{std::move(layout), tensors_per_layer, rank, ranks, heads};
        return blocking([&] { return KvCache(agent, layers, options); });
      }))
      .def_property_readonly("origin", &KvCache::origin)
      .def_static("ticket", &KvCache::ticket)
      .def(
          "offer",
          [](const KvCache& cache, std::string_view pages, int64_t tokens, double lease,
             bool layerwise, std::optional<uint64_t> number) {
            return cache.offer(to_dims(pages), tokens, {from_seconds(lease), layerwise, number});
          },
          Blocks())
      .def(
          "pull",
          [](const KvCache& cache, std::vector<std::string> tickets, std::string_view pages,
             int64_t start, std::optional<int64_t> tokens, std::optional<double> timeout,
             std::optional<Event> after) {
            return cache.pull(std::move(tickets), to_dims(pages),
                              {start, tokens, to_duration(timeout), std::move(after)});
          },
          Blocks())
      .def("close", &KvCache::close, Blocks());
}

}  // namespace towline::python
