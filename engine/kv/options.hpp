#pragma once

#include <optional>
#include <string>

#include <towline/storage/layout/view.hpp>
#include <towline/transport/event.hpp>

namespace towline {

struct KvCacheOptions {
  /// A letter for each dimension of the tensors: `p` the page, `t` the token within it, `h` the
  /// head, `d` the rest, and `k` keys or values. There need be no `k` or `h`.
  std::string layout = "kpthd";
  /// The number of consecutive tensors that make one layer. It is 2 if keys and values are separate
  /// tensors.
  size_t tensors_per_layer = 1;
  /// This cache's rank in tensor parallelism. The heads are split among the ranks in order.
  int64_t rank = 0;
  int64_t ranks = 1;
  /// The model's number of KV heads. The default is this cache's number times `ranks`. If there are
  /// more ranks than heads, several ranks hold the same head.
  std::optional<int64_t> heads = {};
  /// Where that number differs among the tensors, this has one for each, in place of `heads`.
  Dims heads_by_tensor = {};
  /// For a pipeline stage, these are the index of its first layer and the model's number of layers.
  int64_t first_layer = 0;
  std::optional<int64_t> total_layers = {};
};

struct KvOfferOptions {
  /// The offer lapses after this long with no layer announced and no word from a reader.
  Duration lease = std::chrono::seconds(30);
  /// If true, a layer can be read only after its `announce`. If false, all layers are announced at
  /// once.
  bool layerwise = false;
  /// The offer's number, for a caller who must know the ticket beforehand. It must be above 0, and
  /// above the number of the cache's last offer.
  std::optional<uint64_t> number = {};
};

struct KvPullOptions {
  /// The first token to fill. Earlier tokens are in place already.
  int64_t start = 0;
  /// The token to stop before. By default the pull goes to the end of the offer.
  std::optional<int64_t> tokens = {};
  /// The deadline, counted from the call.
  std::optional<Duration> timeout = {};
  /// No page is written before this event has ended.
  std::optional<Event> after = {};
};

}  // namespace towline
