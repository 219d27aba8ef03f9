#pragma once

#include <towline/common/descriptor_offer.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/base/quota.hpp>
#include <towline/engine/pool/protocol/change_messages.hpp>
#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/memory/run.hpp>
#include <towline/transport/rpc/interface.hpp>

// These are the requests that a pool's node serves. VersionDraft, Weights, Repairer, Drainer and
// bounce_transfer.hpp send them from any thread, mostly through node_calls.hpp. NodeServer answers
// them on the agent's workers. No whole tensor travels in a message: the node exposes a grant, and
// the transport moves the bytes.

namespace towline::pooling {

[[noreturn]] inline void refuse_reader(std::string_view action) {
  throw AccessError("the readers' token cannot ", action, " (use the pool's own token)");
}

/// Says how full and how busy a node is.
struct NodeLoad {
  QuotaUsage memory;
  QuotaUsage disk;
  /// The node has yet to receive this many bytes for the copies that it is making.
  uint64_t incoming = 0;
  /// These versions have memory in common with another, so removing one may free none.
  Trailing<ContentId> sharing_memory = {};
};

enum class SweepMode : uint8_t {
  kOnce,     ///< The node catches up with the directory, and frees what it can.
  kPatient,  ///< The node sweeps, but first lets nodes and pins come back from an outage.
  kNone,     ///< The node does not sweep, so it answers even while the directory is unreachable.
};

/// Has the node reconcile its shares with the directory, and then report its load.
struct SweepRequest {
  using Reply = NodeLoad;
  SweepMode mode{};
};

/// Has the node allocate its share of a draft. A share in memory is exposed as a writable grant.
struct ReserveShareRequest {
  using Reply = rpc::NoReply;
  VersionRecord draft;
  std::string_view layout;
};

/// Makes the node's share of a draft read-only, and puts it on disk if the version is durable.
struct SealShareRequest {
  using Reply = rpc::NoReply;
  ContentId content{};
};

/// Asks for a version's serialised layout.
struct GetLayoutRequest {
  using Reply = TrailingBytes;
  ContentId content{};
};

/// Has the node gather a whole version in shared memory. The reply is the name of its grant.
struct GatherVersionRequest {
  using Reply = Trailing<char>;
  VersionRecord record;
};

/// Says which arc a node is to copy, how, and where the new share goes in the record.
struct CopySpec {
  Arc arc = {};
  /// The new share is listed before this node's share on `before_arc`, or last if there is none.
  NodeId before_node{};
  Arc before_arc = {};
  /// 1 if that older share then moves to the end of the record, where it is surplus.
  uint32_t supersedes = 0;
  /// 1 if the copy may evict other versions' spare copies.
  uint16_t displaces = 0;
  /// 1 if the copy runs at full speed even while the pool has readers.
  uint16_t urgent = 0;
};

/// Has the node copy an arc from the shares of `sources`, and enter the new share in the record.
struct CopyShareRequest {
  using Reply = rpc::NoReply;
  VersionRecord sources;
  CopySpec spec;
};

/// A node reports this for each of its sealed shares.
struct ShareStatus {
  Arc arc;
  /// 1 if another node may rely on this share, and drop its own copy.
  uint16_t dependable = 0;
  /// 1 if the node will have the share again after a restart.
  uint16_t survives_restart = 0;
};

struct ShareList {
  NodeId node{};
  Trailing<ShareStatus> shares;
};

/// Asks which shares of a version the node holds.
struct ListSharesRequest {
  using Reply = ShareList;
  ContentId content{};
};

/// Describes a bounce buffer: a temporary grant on a node that holds some slots of a share, end to
/// end. It lets a client reach a share that is on disk. Grant names and errors call it a "window".
struct BounceBufferSpec {
  /// The client draws the id at random, and the grant is named after it.
  uint64_t id = 0;
  ContentId content{};
  Arc arc;
  /// The slots are in rising order.
  Trailing<uint32_t> slots;
};

/// Has the node fill a bounce buffer from a sealed share, and expose it.
struct OpenReadBufferRequest {
  using Reply = rpc::NoReply;
  BounceBufferSpec buffer;
};

/// Has the node expose a writable bounce buffer for a draft's share that is on disk only.
struct OpenWriteBufferRequest {
  using Reply = rpc::NoReply;
  BounceBufferSpec buffer;
};

/// Frees a bounce buffer, after storing in the share the runs that the client has written to it.
struct CloseBufferRequest {
  using Reply = rpc::NoReply;
  uint64_t id = 0;
  Trailing<Run> written = {};
};

/// Has a node on the publisher's host take a sealed memory file as its share of a draft.
struct AdoptShareRequest {
  using Reply = rpc::NoReply;
  ContentId content{};
  DescriptorTicket file{};
};

using NodeApi =
    rpc::Interface<FormatHeader, SweepRequest, ReserveShareRequest, SealShareRequest,
                   GetLayoutRequest, GatherVersionRequest, CopyShareRequest, ListSharesRequest,
                   OpenReadBufferRequest, OpenWriteBufferRequest, CloseBufferRequest,
                   AdoptShareRequest, ComposeShareRequest, AddChangesRequest, ReadChangesRequest>;
inline constexpr NodeApi kNodeApi("pool-node");

/// A bounce buffer holds at most this many bytes, or one slot if that is larger.
inline constexpr uint64_t kBounceBufferBytes = 16 * kMiB;

inline std::string bounce_grant(uint64_t id) { return "window@" + hex(id); }
inline uint64_t slots_per_buffer(const VersionRecord& record) {
  return std::max<uint64_t>(1, kBounceBufferBytes / record.extent_size);
}

}  // namespace towline::pooling
