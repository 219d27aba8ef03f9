#pragma once

#include <span>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/pool/protocol/requests.hpp>

// These are the calls that both clients and nodes make to nodes. PoolClient, VersionDraft and
// ShareLocator use them, as do Repairer, Drainer, Evictor and `copy_share`. Any thread that may
// block can use them: they wait for the answers, and heed the thread's InterruptScope.

namespace towline::pooling {

/// A call is an encoded request, and the address of the node that is to answer it.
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

/// Makes all the calls at once, and returns a reply for each. A node that has not connected within
/// `limit`, or has not answered within `limit` after that, gets a timeout as its status.
std::vector<NodeReply> call_nodes(PeerCache& peers, std::span<const NodeCall> calls,
                                  std::optional<Duration> limit = std::nullopt);

/// Pairs a node with the load that it reported.
struct NodeCapacity {
  NodeRecord node;
  NodeLoad load;

  /// Returns the quota that a version's shares count against: disk if it is durable, else memory.
  QuotaUsage& room_for(const VersionRecord& record) {
    return record.info.durable ? load.disk : load.memory;
  }
  const QuotaUsage& room_for(const VersionRecord& record) const {
    return record.info.durable ? load.disk : load.memory;
  }
};

/// Asks `nodes` for their load, and returns those that answer. Throws if all of them fail.
std::vector<NodeCapacity> query_capacities(PeerCache& peers, std::span<const NodeRecord> nodes,
                                           SweepMode sweep,
                                           std::optional<Duration> limit = std::nullopt);

/// A survey is what some nodes say that they hold of a version.
struct ShareSurvey {
  /// This is the version's record, with every share that was reported.
  VersionRecord all;
  /// This record has only the shares that are sound, and that their nodes mean to keep.
  VersionRecord dependable;
  /// These addresses did not answer.
  std::set<std::string> silent;
};
/// Asks the nodes at `addresses` which shares of the version they hold.
ShareSurvey ask_holders(PeerCache& peers, const VersionRecord& record,
                        const std::set<std::string>& addresses, Duration limit);

/// Fetches a version's serialised layout from any of its holders, and checks it against the digest.
std::string fetch_layout(PeerCache& peers, const VersionRecord& record);

/// Returns true if this failure means that the node was reached, but had no such share in memory.
inline bool lacks_share(const Status& why) {
  return why.code() == Code::kNotFound || why.code() == Code::kRevoked;
}

/// Returns `why`, reworded for the user if it means that the holder no longer has the version.
Status explain_loss(const VersionRecord& record, const std::string& holder, const Status& why);

}  // namespace towline::pooling
