#pragma once

#include <towline/common/codec.hpp>

// What decode asks of prefill's cache. A request is a Verb, an offer's number and any arguments.
// It waits for an offer that has yet to be made, and is refused once the offer has ended. The
// ticket carries the version.
//
// Prefill reuses pages only after their offer has ended. So bytes that landed before a request
// which is then answered are the offered ones, and no others count.

namespace towline::kv {

/// Append only. "Ready" is the number of layers, from the first, that may be read.
enum class Verb : uint8_t {
  kClaim,    ///< -> ready, tokens, geometry, pages. The offer now ends with this connection.
  kAwait,    ///< A layer -> ready, once that is.
  kConfirm,  ///< -> ready.
  kFinish,   ///< This rank, how many read the offer, and a status if it failed.
};

inline Encoder request(Verb verb, uint64_t number) {
  Encoder out;
  out.put(verb).put(number);
  return out;
}

}  // namespace towline::kv
