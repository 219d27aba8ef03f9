#pragma once

#include <span>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/protocol/requests.hpp>

// The calls that clients and nodes both make of nodes. They wait for the answers, and heed the
// thread's InterruptScope.

namespace towline::pooling {

struct NodeCall {
  template <class Request>
  NodeCall(std::string node, const Request& typed)
      : address(std::move(node)), request(NodeApi::bytes_of(typed)) {}

  std::string address;
  std::string request;
};

struct NodeReply {
  Status status;
  std::string body;
};

/// Makes all the calls at once. A node that has not answered within `limit` gets a TimeoutError.
std::vector<NodeReply> call_nodes(PeerCache& peers, std::span<const NodeCall> calls,
                                  std::optional<Duration> limit = std::nullopt);

/// A node, and the room that it has.
struct NodeCapacity {
  NodeRecord node;
  NodeLoad load;

  /// The room that counts for a version's shares.
  QuotaUsage& room_for(const VersionRecord& record) {
    return record.info.durable ? load.disk : load.memory;
  }
  const QuotaUsage& room_for(const VersionRecord& record) const {
    return record.info.durable ? load.disk : load.memory;
  }
};

/// Those of `nodes` that answer. Throws if none does.
std::vector<NodeCapacity> query_capacities(PeerCache& peers, std::span<const NodeRecord> nodes,
                                           SweepMode sweep,
                                           std::optional<Duration> limit = std::nullopt);

/// What some nodes say that they hold of a version.
struct ShareSurvey {
  /// The version's record, with those shares.
  VersionRecord all;
  /// The same with only the shares that are sound, and that their nodes mean to keep.
  VersionRecord dependable;
  /// The addresses that did not answer.
  std::set<std::string> silent;
};
ShareSurvey ask_holders(PeerCache& peers, const VersionRecord& record,
                        const std::set<std::string>& addresses, Duration limit);

/// A version's serialised layout, from any of its holders.
std::string fetch_layout(PeerCache& peers, const VersionRecord& record);

/// Whether a node that failed like this was reached, and had no such share in memory.
inline bool lacks_share(const Status& why) {
  return why.code() == Code::kNotFound || why.code() == Code::kRevoked;
}

/// `why` a holder could not serve, with what it means if the holder lacks the version.
Status explain_loss(const VersionRecord& record, const std::string& holder, const Status& why);

}  // namespace towline::pooling
