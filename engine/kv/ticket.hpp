#pragma once

#include <towline/engine/kv/geometry.hpp>

namespace towline::kv {

/// Changes whenever older builds would misread a ticket or a request.
inline constexpr int kFormat = 1;

/// A cache that makes offers.
struct OfferSource {
  std::string address;
  /// Drawn at random, so that no ticket is taken for one of a later process at the same address.
  uint64_t id = 0;
  HeadRange heads;

  /// Of the cache's grant, and of its service.
  std::string name() const;
};

/// Writes the start of the cache's tickets, which `KvCache::origin` returns. It is printable ASCII
/// if the address is.
std::ostream& operator<<(std::ostream& out, const OfferSource& source);

struct Ticket {
  OfferSource source;
  uint64_t number = 0;

  static std::string str(std::string_view origin, uint64_t number);
  /// Throws FormatError, or MismatchError for another version's.
  static Ticket parse(std::string_view written);
};

/// What one decode rank has to do with one offer.
struct PullAssignment {
  Ticket ticket;
  /// None, if no rank needs the offer and this one is to say so.
  HeadRange heads;
  /// How many ranks have an errand with it.
  int64_t readers = 0;
};

/// Each head of `rank` comes from one offer. Every rank works out the same sharing from the same
/// tickets, in any order, so ranks need not talk. Throws MismatchError if a head is in none.
std::vector<PullAssignment> assign_heads(std::vector<std::string> tickets, int64_t rank,
                                         int64_t ranks, int64_t total_heads);

}  // namespace towline::kv
