#pragma once

#include <cstdint>
#include <string>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>

// These types are the frames of the control channel, and requests.hpp has their bodies. Channel
// reads and writes them on the control thread, for the initiator's Connection and the target's
// Session.

namespace towline {

/// The kind of a control message. The values cross the wire, so new ones may only be appended.
enum class MessageKind : uint32_t {
  // Either side sends these.
  kPing,  ///< A ping asks for a kPong.
  kPong,
  kGoodbye,  ///< The body says why the sender is hanging up.

  // The initiator sends these requests. The target answers each with a kReply or a kRefusal that
  // has the request's id.
  kLink,    ///< The body is a LinkRequest.
  kFence,   ///< The body is a FenceRequest.
  kOpen,    ///< The body is an OpenGrantRequest.
  kAudit,   ///< The body is a ChecksumRequest.
  kNotice,  ///< The body is a NoticeRequest.
  kCall,    ///< The body is a CallRequest.
  kReply,
  kRefusal,  ///< The body is a Code, and then the error's message.

  // These two end a lease. They have no body, and their id is the grant's.
  kRecall,   ///< The target says that the grant is being revoked.
  kRelease,  ///< The initiator has nothing in flight for the lease, and will send no more.

  // The initiator sends these about a grant that is on a device or has gaps.
  kRing,         ///< The body is a RingRequest.
  kStage,        ///< The body is a StageRequest.
  kUnmapped,     ///< The initiator has no buffer mapped of the grant with this id.
  kFetchWrite,   ///< The body is a FetchWriteRequest.
  kUnmapSource,  ///< The body is an UnmapSourceRequest.
};

/// The header that precedes a body of `size` bytes on the socket.
struct FrameHeader {
  MessageKind kind;
  uint32_t size;
  uint64_t id;
};

struct Message {
  /// The largest body, which is enough for the layout of a million tensors.
  static constexpr uint64_t kMaxBody = 256 * kMiB;
  /// The limit on the bytes that wait to be sent to one peer, and also on the bytes of one peer's
  /// requests that wait for an answer.
  static constexpr uint64_t kMaxQueued = 2 * kMaxBody;

  MessageKind kind = MessageKind::kPing;
  uint64_t id = 0;
  std::string body = {};
  /// True if there was no memory for the body when the message arrived. Only the body's first eight
  /// bytes are kept then.
  bool truncated = false;

  static Status check_size(uint64_t size) {
    if (size <= kMaxBody) return {};
    return {Code::kResource, text("a control message of ", format_bytes(size),
                                  " is above the limit of ", format_bytes(kMaxBody))};
  }
};

}  // namespace towline
