#pragma once

#include <towline/engine/kv/geometry.hpp>

// A ticket is a line of text that tells decode where an offer is. `KvCache::offer` writes tickets,
// and `KvCache::pull` parses them and decides which heads to read from each. Both do so on their
// caller's thread.

namespace towline::kv {

/// The hand-off's version. It changes whenever older builds would misread a ticket or a request.
inline constexpr int kFormat = 1;

/// A cache that makes offers.
struct OfferSource {
  std::string address;
  /// The id is random, so that an old ticket never matches a later process at the same address.
  uint64_t id = 0;
  HeadRange heads;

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
  /// The heads to read. The range is empty if no rank needs the offer, and this rank is only to
  /// give it back.
  HeadRange heads;
  /// The number of decode ranks that have an assignment for this offer.
  int64_t readers = 0;
};

/// Chooses the offer that each head of `rank` comes from. Every rank works out the same assignments
/// from the same tickets, in any order, so ranks need not talk. Throws MismatchError if no ticket
/// has some head.
std::vector<PullAssignment> assign_heads(std::vector<std::string> tickets, int64_t rank,
                                         int64_t ranks, int64_t total_heads);

}  // namespace towline::kv
