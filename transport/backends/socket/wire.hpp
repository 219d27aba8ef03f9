#pragma once

#include <towline/transport/backend/backend.hpp>

// A stream carries slices, and their answers in the same order.
//
//   read:   SliceHeader, regions             ->   the regions' bytes
//   write:  SliceHeader, regions, bytes      ->   kDone, once they are in place
//   fetch:  SliceHeader, regions, sources    ->   an Acknowledgement
//   borrow: as a read
//   vouch:  SliceHeader                      ->   kDone
//
// The owner may answer a borrow by splicing its pages into the socket, and cannot take them back.
// So the bytes count only once it has vouched, after they arrived, that the grant is still lent.
//
// A fetch is a write between processes on one host. Its sources are addresses in the initiator,
// which the owner copies from.
//
// There is no refusal. A lease cannot lapse while a slice is unanswered, so a slice outside a live
// grant means a broken peer, and the owner hangs up on it.

namespace towline::sockets {

enum class SliceOpcode : uint16_t { kRead, kWrite, kFetch, kSplicedRead, kConfirmLease };
using enum SliceOpcode;

enum class Acknowledgement : uint8_t {
  kDone = 1,
  kUnable,  ///< Send this slice again, as a write.
  kDenied,  ///< And all later ones too.
};

struct SliceHeader {
  static constexpr uint32_t kMaxRegions = 4096;
  static constexpr uint64_t kMaxBytes = 64 * kMiB;

  GrantId grant;
  SliceOpcode opcode;
  uint16_t sources;  ///< For a fetch, how many Regions of addresses follow those of the grant.
  uint32_t more;     ///< How many Regions of the grant follow the first.
  Region first;      ///< Offsets into the grant.
};

static_assert(sizeof(SliceHeader) == 32, "it is sent as it lies in memory, so it has no padding");

}  // namespace towline::sockets
