#pragma once

#include <towline/transport/backend.hpp>

// A stream carries slices, and their answers in the same order.
//
//   read:   SliceHeader, regions           ->   the regions' bytes
//   write:  SliceHeader, regions, bytes    ->   one byte, once they are in place
//
// There is no refusal. A lease cannot lapse while a slice is unanswered, so a slice outside a live
// grant means a broken peer, and the owner hangs up on it.

namespace towline::tcp {

struct SliceHeader {
  static constexpr uint32_t kMaxRegions = 4096;
  static constexpr uint64_t kMaxBytes = 64 * kMiB;

  GrantId grant;
  uint32_t writes;  ///< 0 for a read, 1 for a write.
  uint32_t more;    ///< How many Regions follow the first.
  Region first;     ///< Offsets into the grant.
};

}  // namespace towline::tcp
