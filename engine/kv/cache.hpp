#pragma once

#include <towline/transport/agent.hpp>

namespace towline {

struct KvCacheOptions {
  /// A letter for each dimension of the tensors: `p` the page, `t` the token within it, `h` the
  /// head, `d` the rest, and `k` keys or values. There need be no `k` or `h`.
  std::string layout = "kpthd";
  /// How many tensors in a row are one layer: 2 where keys and values are apart.
  size_t tensors_per_layer = 1;
  /// This cache's place in tensor parallelism. The ranks have the heads in order.
  int64_t rank = 0;
  int64_t ranks = 1;
  /// The model's KV heads: by default, this cache's times `ranks`. Ranks that outnumber them share
  /// them.
  std::optional<int64_t> heads = {};
};

struct KvOfferOptions {
  /// The offer lapses after this long with no layer announced and no word from a reader.
  Duration lease = std::chrono::seconds(30);
  /// Whether each layer waits for its `announce`. Otherwise all are announced now.
  bool layerwise = false;
  /// For one who must know the ticket beforehand. It must be above the cache's last, and 0.
  std::optional<uint64_t> number = {};
};

struct KvPullOptions {
  /// Tokens before this are in place already.
  int64_t start = 0;
  /// Where to stop: by default, at the end of the offer.
  std::optional<int64_t> tokens = {};
  /// The deadline, counted from the call.
  std::optional<Duration> timeout = {};
  /// No page is written before this has ended.
  std::optional<Event> after = {};
};

namespace kv {
class CacheState;
}

/// Pages that prefill has lent, and the event of their return. It ends well when every decode rank
/// has pulled them. Ended in any way, they may be reused. Dropping the handle lets it run on.
class KvOffer : public Event {
 public:
  /// For decode. A short line of ASCII.
  const std::string& ticket() const { return ticket_; }

  /// Lets a layer be read, after `after` and the work that this thread's current streams have now.
  /// It does not wait, and does nothing to an offer that has ended.
  void announce(size_t layer, std::optional<Event> after = std::nullopt) const;

  /// Ends it at once. A reader fails, and keeps nothing that the pages hold from now on.
  void cancel() const;

  void set(Status) const = delete;

 private:
  friend class KvCache;
  KvOffer(const Event& ended, std::shared_ptr<kv::CacheState> cache, uint64_t number);

  std::shared_ptr<kv::CacheState> cache_;
  uint64_t number_;
  std::string ticket_;
};

/// The filling of a request's pages. Ended in any way, it writes to them no more.
class KvPull : public Transfer {
 public:
  /// Ends once that layer is in place, or with the pull's failure.
  const Event& layer(size_t index) const;

  /// Once it or a layer has failed, the pages that it was to write, and otherwise none. Each of
  /// their layers holds this request's values, what it held before, or zeros.
  Dims failed_pages() const;

 private:
  friend class KvCache;
  KvPull(Transfer whole, std::vector<Event> layers, Dims pages)
      : Transfer(std::move(whole)), layers_(std::move(layers)), pages_(std::move(pages)) {}

  std::vector<Event> layers_;
  Dims pages_;
};

/// One rank's paged KV cache, which can lend pages and fill its own from another's. The two may
/// differ in ranks, page size and layout. Copies are the same cache, and any thread may use one.
/// It closes when `close` is called, or when it and all its offers and pulls are gone.
class KvCache {
 public:
  /// The tensors are the layers, in order. It holds them. Throws InvalidArgumentError.
  KvCache(Agent agent, const TensorSet& layers, const KvCacheOptions& options = {});

  /// Lends the first `tokens` tokens of `pages`, which must not change until the offer has ended.
  /// The agent must listen. From the first offer on, its peers can read the whole cache.
  KvOffer offer(Dims pages, int64_t tokens, const KvOfferOptions& options = {}) const;

  /// Starts filling `pages`, a request's page table from its first token, from one offer of each
  /// prefill rank. Each decode rank passes all of the tickets. It writes nothing before the work
  /// that this thread's current streams have now. With no tokens, it only gives the offers back.
  ///
  /// Wrong pages or tickets throw here. Anything else fails the pull, and ends the offers.
  KvPull pull(std::vector<std::string> tickets, Dims pages, KvPullOptions options = {}) const;

  /// With a number, it makes the ticket that such an offer will have. A pull waits for that offer.
  const std::string& origin() const;
  static std::string ticket(std::string_view origin, uint64_t number);

  /// Cancels the offers and the pulls, and waits for those. The agent stays open.
  void close() const;

 private:
  std::shared_ptr<kv::CacheState> state_;
};

}  // namespace towline
