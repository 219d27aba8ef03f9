#include <towline/engine/kv/cache.hpp>

#include "bindings.hpp"

namespace towline::python {

void bind_kv(py::module_& module) {
  py::class_<KvOffer, Event>(
      module, "KvOffer", Handle(),
      "An offer of pages to decode. The pages may be reused once the offer has ended.")
      .def_property_readonly("ticket", &KvOffer::ticket,
                             "A short line of text, which decode passes to `pull`.")
      .def("announce", &KvOffer::announce, py::arg("layer"), py::arg("after") = py::none(),
           Blocks(),
           "Lets a layer be read, once `after` has ended and the current stream has done the work "
           "that it has now.")
      .def("cancel", &KvOffer::cancel, Blocks(),
           "Ends the offer at once, so that the pages can be reused.");
  py::class_<KvPull, Transfer>(module, "KvPull", Handle(),
                               "A transfer that fills a request's pages.")
      .def(
          "layer", [](const KvPull& pull, size_t index) { return pull.layer(index); },
          py::arg("index"), "Returns an event that ends when that layer has arrived.")
      .def("request_stop", &KvPull::request_stop, Blocks(),
           "Stops the pull as `cancel` does, but does not wait for it to end.")
      .def("failed_pages", &KvPull::failed_pages,
           "Returns the pages that the pull was to write if it has failed, and otherwise none.");
  py::class_<KvCache>(module, "KvCache", Handle())
      .def(py::init([](const Agent& agent, const TensorSet& layers, std::string layout,
                       size_t tensors_per_layer, int64_t rank, int64_t ranks,
                       std::optional<int64_t> heads, Dims heads_by_tensor, int64_t first_layer,
                       std::optional<int64_t> total_layers) {
        const KvCacheOptions options{
            std::move(layout),          tensors_per_layer, rank,        ranks, heads,
            std::move(heads_by_tensor), first_layer,       total_layers};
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
      .def("renew", &KvCache::renew, Blocks())
      .def("close", &KvCache::close, Blocks());
}

}  // namespace towline::python
