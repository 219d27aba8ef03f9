#pragma once

#include <towline/common/codec.hpp>
#include <towline/transport/backend/backend.hpp>
#include <towline/transport/control/message.hpp>

// These structs are the bodies of the control channel's requests and replies, as docs/wire.md lists
// them. At the initiator, Peer, Operation, Route, Staging, Pipeline and Connection make the
// requests. Connection encodes a request on whichever thread makes it, and sends it as the struct's
// `kKind`. The target's Session decodes it on the control thread or on a worker. A `string_view`
// field points into the caller's data, or into the message that was decoded.

namespace towline {

/// Returns a grant's id as it appears in a frame's header and in the debug log.
inline uint64_t number_of(GrantId grant) { return static_cast<uint64_t>(grant); }

/// Asks the target to create a backend's endpoint in a slot. The reply is the endpoint's answer.
struct LinkRequest {
  static constexpr MessageKind kKind = MessageKind::kLink;
  std::string backend;
  uint32_t slot;
  std::string offer;
};

/// Asks the target to destroy the endpoint in a slot. The empty reply is sent once it has done so.
struct FenceRequest {
  static constexpr MessageKind kKind = MessageKind::kFence;
  std::string backend;
  uint32_t slot;
  /// The initiator sends an empty string here, which the target ignores.
  IfPresent<std::string_view> unused = std::string_view();
};

/// Asks for a lease on the grant with this name. The reply is a LeaseReply.
struct OpenGrantRequest {
  static constexpr MessageKind kKind = MessageKind::kOpen;
  std::string backend;
  std::string_view grant;
};

/// Asks for a lease on the session's staging ring, which `grant` needs. The reply is a LeaseReply.
struct RingRequest {
  static constexpr MessageKind kKind = MessageKind::kRing;
  std::string backend;
  GrantId grant;
  /// The size of the ring, from `kRingBytes` to `kLargestRingBytes`.
  uint64_t size;
};

/// Says how to reach a grant that is on a GPU, or that the backend cannot reach.
struct ReachabilityReply {
  /// Why the backend cannot reach the grant. It is empty if the backend can.
  std::string obstacle;
  /// The result of `SharedBuffers::describe`. It is empty if the grant cannot be mapped.
  std::string buffers;
  bool on_gpu = false;
  /// True if the target takes a FetchWriteRequest for this grant.
  bool fetches_writes = false;
};

/// Gives the initiator a lease, which it must later release.
struct LeaseReply {
  GrantId grant;
  bool writable;
  /// The result of `Layout::serialize`.
  std::string_view layout;
  /// The backend's keys. They are empty if `reachability` names an obstacle.
  std::string_view keys;
  IfPresent<ReachabilityReply> reachability;
};

/// Asks whether some regions of a grant have the checksum that the initiator computed for its own
/// side. A batch that has landed is verified in parts, with one request for each.
struct ChecksumRequest {
  static constexpr MessageKind kKind = MessageKind::kAudit;
  GrantId grant;
  uint64_t sum;
  /// The regions of the grant, in the order in which they were summed.
  Trailing<Region> regions;

  /// Sums the next part of a batch at the initiator, and advances `cursor` past that part.
  static ChecksumRequest for_next_part(SegmentCursor& cursor, const Batch& batch);
  /// Sums the regions at the target. Throws ChecksumError if the sums differ, and FormatError for
  /// a region outside the grant or for too many bytes.
  void verify(const TargetLease& lease) const;
};

/// Asks the target to copy between a grant and the session's ring: out of the grant for a read, and
/// into the grant for a write. The empty reply is sent once the copy is complete. A request with no
/// runs only confirms that the lease is still valid.
struct StageRequest {
  static constexpr MessageKind kKind = MessageKind::kStage;
  GrantId grant;
  Direction direction;
  Trailing<Run> runs;

  /// Decodes a request, but stops one run past the limit, so that a huge one takes no memory.
  static StageRequest decode_bounded(std::string_view body);
  /// Returns the runs as a plan. Throws FormatError for more than a chunk, or an unknown direction.
  Plan to_plan() const;
  /// Throws AccessError unless the leases on the grant and on the ring allow the copy.
  void check(const Plan& plan, const TargetLease& lease, const TargetLease* ring) const;
};

/// Asks the target to have its GPU copy into a grant from the initiator's GPU buffers. The reply is
/// empty once the copy is complete, or says why the target cannot map the buffers.
struct FetchWriteRequest {
  static constexpr MessageKind kKind = MessageKind::kFetchWrite;
  /// A request copies at most this many bytes, so that a revoke is not kept waiting.
  static constexpr uint64_t kMaxBytes = 64 * kMiB;

  GrantId grant;
  /// The result of `SharedBuffers::describe`, in whose offsets the runs' sources are.
  std::string_view buffers;
  Trailing<Run> runs;

  /// Returns the runs as a plan. Throws unless there are few enough, and the lease allows them.
  Plan to_plan(const TargetLease& lease) const;
};

/// Asks the target to unmap a buffer that it has fetched writes from. The empty reply is sent once
/// it has.
struct UnmapSourceRequest {
  static constexpr MessageKind kKind = MessageKind::kUnmapSource;
  /// The buffer's handle, as it was in the FetchWriteRequests.
  std::string_view handle;
};

/// Leaves a notice for the target's `Agent::next_notice`. The reply is empty.
struct NoticeRequest {
  static constexpr MessageKind kKind = MessageKind::kNotice;
  static constexpr uint64_t kMaxBytes = kMiB;
  TrailingBytes notice;
};

/// Calls one of the target's services. The reply is the service's answer.
struct CallRequest {
  static constexpr MessageKind kKind = MessageKind::kCall;
  std::string_view service;
  std::string_view request;
};

}  // namespace towline
