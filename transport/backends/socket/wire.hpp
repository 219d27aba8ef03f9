#pragma once

#include <towline/transport/backend/backend.hpp>

// This is the protocol between a `Requester` and a `Responder`, which speak it on their lanes. A
// stream carries requests one way, and their answers the other way in the same order.
//
//   kRead:         SliceHeader, regions            ->   the regions' bytes
//   kWrite:        SliceHeader, regions, bytes     ->   kDone, once they are in place
//   kFetch:        SliceHeader, regions, sources   ->   an Acknowledgement
//   kSplicedRead:  SliceHeader, regions            ->   the regions' bytes
//   kConfirmLease: SliceHeader                     ->   kDone
//
// The target may answer a spliced read by putting its pages into the socket, and cannot take them
// back. So the bytes count only once it has confirmed, after they arrived, that the lease holds.
//
// A fetch is a write between processes on one host. Its sources are addresses in the initiator,
// which the target copies from.
//
// No answer refuses a request. A lease cannot lapse while a slice is unanswered, so a slice outside
// a live grant means a broken peer, and the target hangs up on it.

namespace towline::sockets {

enum class SliceOpcode : uint16_t { kRead, kWrite, kFetch, kSplicedRead, kConfirmLease };
using enum SliceOpcode;

enum class Acknowledgement : uint8_t {
  kDone = 1,
  kUnable,  ///< The initiator must send this slice again, as a write.
  kDenied,  ///< The initiator must send this slice and all later ones as writes.
};

struct SliceHeader {
  static constexpr uint32_t kMaxRegions = 4096;
  static constexpr uint64_t kMaxBytes = 64 * kMiB;

  GrantId grant;
  SliceOpcode opcode;
  uint16_t sources;  ///< For a fetch, the number of source regions after the grant's regions.
  uint32_t more;     ///< The number of the grant's regions that follow the first.
  Region first;      ///< The first region, in offsets into the grant.
};

static_assert(sizeof(SliceHeader) == 32, "it is sent as it lies in memory, so it has no padding");

}  // namespace towline::sockets
