#pragma once

#include <map>

#include <towline/engine/kv/geometry.hpp>

// A ticket is a line of text that tells decode where an offer is. `KvCache::offer` writes tickets,
// and `KvCache::pull` parses them and decides which heads to read from each. Both do so on their
// caller's thread.

namespace towline::kv {

/// The hand-off's version. It changes whenever older builds would misread a ticket or a request.
inline constexpr int kFormat = 2;

/// Says which part of a model's KV cache one rank has.
struct CachePlace {
  int64_t rank = 0;
  int64_t ranks = 1;
  IndexRange layers;
  /// The result of `Geometry::head_totals`.
  Dims head_totals;

  /// Throws InvalidArgumentError if the cache's layers do not fit in the model's.
  static CachePlace of(const Geometry& geometry, const KvCacheOptions& options);

  /// Returns the rank's heads in a part of which the model has `total`.
  IndexRange heads(int64_t total) const { return IndexRange::of_rank(rank, ranks, total); }
};

/// Returns `total`, or for `kUnknownHeads` the most heads that leave one to each rank of both
/// sides. If the model has fewer, the ranks that this takes to have different heads have equal
/// copies.
int64_t settle_heads(int64_t total, const CachePlace& there, const CachePlace& here);

/// Maps the model's number of heads in a part to some of those heads.
using HeadsByTotal = std::map<int64_t, IndexRange>;

/// A cache that makes offers.
struct OfferSource {
  std::string address;
  /// The id is random, so that an old ticket never matches a later process at the same address.
  uint64_t id = 0;
  CachePlace place;

  /// Returns the name of both the cache's grant and its service.
  std::string name() const;
};

/// Writes the start of the cache's tickets, which `KvCache::origin` returns. It is printable ASCII
/// if the address is.
std::ostream& operator<<(std::ostream& out, const OfferSource& source);

struct Ticket {
  OfferSource source;
  uint64_t number = 0;

  static std::string str(std::string_view origin, uint64_t number);
  /// Throws FormatError if `written` is not a ticket, or MismatchError if it is of another version.
  static Ticket parse(std::string_view written);
};

/// What one decode rank has to do with one offer.
struct PullAssignment {
  Ticket ticket;
  /// The heads to read. There are none if this rank is only to give the offer back.
  HeadsByTotal heads;
  /// The number of ranks in this pipeline stage that have an assignment for this offer.
  int64_t readers = 0;
};

/// Chooses the offer that each head of each layer of `here` comes from. Every rank of a stage works
/// out the same assignments from the same tickets, in any order, so ranks need not talk. Throws
/// MismatchError if no ticket has some layer or head.
std::vector<PullAssignment> assign_offers(std::vector<std::string> tickets, const CachePlace& here);

}  // namespace towline::kv
