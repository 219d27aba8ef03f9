#pragma once

#include <cstdint>
#include <string>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>

namespace towline {

/// What a control message says. The values cross the wire: append only.
enum class MessageKind : uint32_t {
  // Either way.
  kPing,  ///< Asks for a kPong.
  kPong,
  kGoodbye,  ///< Body: why the sender is hanging up.

  // Requests from the initiator. Each gets a kReply or a kRefusal with its id.
  kLink,    ///< Body: backend name, slot, offer. Reply: the endpoint's answer.
  kFence,   ///< Body: backend name, slot. Reply: nothing, once that endpoint has been destroyed.
  kOpen,    ///< Body: backend name, a grant's name. Reply: see lease.hpp.
  kAudit,   ///< Body: see audit.hpp.
  kNotice,  ///< Body: the notice.
  kCall,    ///< Body: service name, request. Reply: the service's answer.
  kReply,
  kRefusal,  ///< Body: a Code, then the message.

  // Ending a lease. The id is the grant's.
  kRecall,   ///< From the owner: the grant is being revoked.
  kRelease,  ///< From the initiator: nothing is in flight for it, and nothing more will be.

  // Requests about a grant that lies on a device.
  kRing,      ///< Body: backend name, grant id. Reply: as to kOpen, for the session's pinned ring.
  kStage,     ///< Body: a StageRequest. Reply: nothing, once that copy is complete.
  kUnmapped,  ///< From the initiator, for the grant with this id: it has none of its buffers
              ///< mapped.
};

/// What goes before a body of `size` bytes.
struct FrameHeader {
  MessageKind kind;
  uint32_t size;
  uint64_t id;
};

struct Message {
  /// Enough for the layout of a million tensors.
  static constexpr uint64_t kMaxBody = 256 * kMiB;
  /// How much may wait to be sent to one peer, and how much of one peer's may wait for an answer.
  static constexpr uint64_t kMaxQueued = 2 * kMaxBody;

  MessageKind kind = MessageKind::kPing;
  uint64_t id = 0;
  std::string body = {};
  /// True when it arrived and there was no memory for its body, of which only the first eight bytes
  /// are kept.
  bool truncated = false;

  static Status check_size(uint64_t size) {
    if (size <= kMaxBody) return {};
    return {Code::kResource, text("a control message of ", format_bytes(size),
                                  " is above the limit of ", format_bytes(kMaxBody))};
  }
};

}  // namespace towline
