#pragma once

#include <towline/transport/rpc/interface.hpp>

// These are the messages that a group's ranks send each other, and docs/wire.md gives their bytes.
// `Mesh` and `Collective` send them on the thread that calls the collective. `RankMessageService`
// receives them on a worker thread.

namespace towline {

/// The values cross the wire, so new kinds go last.
enum class RankMessageKind : uint8_t {
  kHello,    ///< A connection's first message. The body is a `RankHello`.
  kOffer,    ///< Starts an exchange. The body is a `CollectiveOffer`.
  kDone,     ///< The sender has read or written all that it wanted. The body is empty.
  kFailure,  ///< The step has failed on the sender. The body is a serialized `Status`.
  kFlush,    ///< The reply shows that every earlier message has arrived. The body is empty.
  kReady,    ///< The body is a word that says whether the sender can use NCCL for this exchange.
};

/// A message about one step, which is a collective or a round. A step's name starts with the name
/// of the round that contains it. The body stays encoded until the step collects the message.
struct RankMessage {
  using Reply = rpc::NoReply;
  RankMessageKind kind;
  std::string step = {};
  std::string body = {};
};

struct RankHello {
  int32_t rank = 0;
};

struct CollectiveOffer {
  /// Describes the collective that the sender has called, so that ranks can see if they disagree.
  std::string call;
  /// The name and serialized layout of the sender's grant. Both are empty if it offers no tensors.
  std::string grant = {};
  std::string layout = {};
};

using RankApi = rpc::Interface<rpc::NoHeader, RankMessage>;
inline constexpr RankApi kRankApi("towline.group");

}  // namespace towline
