#pragma once

#include <towline/engine/kv/options.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

namespace kv {
class CacheState;
}

/// The pages that prefill has lent, as an event that ends when they are returned. It succeeds when
/// every decode rank has pulled them. However it ends, the pages may then be reused. Dropping the
/// handle does not end the offer.
class KvOffer : public Event {
 public:
  /// Returns the short line of ASCII that decode passes to `KvCache::pull`.
  const std::string& ticket() const { return ticket_; }

  /// Lets a layer be read, after `after` and the work that this thread's current streams have now.
  /// It does not wait, and does nothing to an offer that has ended.
  void announce(size_t layer, std::optional<Event> after = std::nullopt) const;

  /// Ends the offer at once. A pull from it fails, and keeps nothing that is written to the pages
  /// from now on.
  void cancel() const;

  void set(Status) const = delete;

 private:
  friend class KvCache;
  KvOffer(const Event& ended, std::shared_ptr<kv::CacheState> cache, uint64_t number);

  std::shared_ptr<kv::CacheState> cache_;
  uint64_t number_;
  std::string ticket_;
};

/// The transfer that fills a request's pages. However it ends, it writes to them no more.
class KvPull : public Transfer {
 public:
  /// Returns an event that ends once that layer is in place, or else with the pull's failure.
  const Event& layer(size_t index) const;

  /// Returns the pages that the pull was to write if it or a layer has failed, and otherwise none.
  /// Each layer of those pages holds this request's values, what it held before, or zeros.
  Dims failed_pages() const;

 private:
  friend class KvCache;
  KvPull(Transfer whole, std::vector<Event> layers, Dims pages)
      : Transfer(std::move(whole)), layers_(std::move(layers)), pages_(std::move(pages)) {}

  std::vector<Event> layers_;
  Dims pages_;
};

/// One rank's paged KV cache, which can lend pages and fill its own from another's. The two may
/// differ in ranks, pipeline stages, page size and layout. Copies are the same cache, and any
/// thread may use one. It closes when `close` is called, or when it and all its offers and pulls
/// are gone.
class KvCache {
 public:
  /// `layers` has the cache's tensors in layer order, and the cache keeps them alive. Throws
  /// InvalidArgumentError.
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

  /// Restarts the leases of the offers that this rank would pull, and does not wait. Decode calls
  /// it while a request waits in its queue. Wrong tickets throw, and any other failure is ignored.
  void renew(std::vector<std::string> tickets) const;

  /// `ticket(origin(), number)` is the ticket that this cache's offer of that number will have. A
  /// pull may start before the offer is made, and then waits for it.
  const std::string& origin() const;
  static std::string ticket(std::string_view origin, uint64_t number);

  /// Cancels the offers and the pulls, and waits for the pulls to end. The agent stays open.
  void close() const;

 private:
  std::shared_ptr<kv::CacheState> state_;
};

}  // namespace towline
