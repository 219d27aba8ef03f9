#pragma once

#include <towline/common/units.hpp>
#include <towline/engine/base/quota.hpp>
#include <towline/engine/pool/protocol/record.hpp>

// What clients and other nodes ask of a node, through `Peer::call`. A request is `kFormat`, a Verb
// and its arguments. Tensors never travel here: the node exposes a grant, and the transport moves
// them. docs/wire.md has the fields.

namespace towline::pooling {

inline constexpr std::string_view kNodeService = "pool-node";

/// Append only.
enum class Verb : uint8_t {
  kSweep,        ///< Gives a NodeLoad, once the node has caught up with the directory.
  kReserve,      ///< Makes the node's share of a draft.
  kSeal,         ///< Makes that share read-only, and writes it to disk if the version is durable.
  kLayout,       ///< Gives a version's layout.
  kGather,       ///< Gives the grant on a whole copy in shared memory, once the node has one.
  kCopy,         ///< Has the node copy an arc from the version's holders, and enter it as a share.
  kShares,       ///< Gives the node's id, and a HeldShare for each of its shares of a version.
  kReadWindow,   ///< Exposes some slots of a share, which need not be in memory.
  kWriteWindow,  ///< Exposes a buffer for some slots of a draft's share that is on disk only.
  kCloseWindow,  ///< Frees a window, after writing the given runs of it to the share.
};

inline Encoder node_request(Verb verb) { return std::move(versioned().put(verb)); }

[[noreturn]] inline void refuse_reader(std::string_view action) {
  throw AccessError("the readers' token cannot ", action, " (use the pool's own token)");
}

/// The argument of kSweep: what the node does before it answers.
enum class Sweep : uint8_t {
  kOnce,     ///< It catches up with the directory, and frees what it can.
  kPatient,  ///< The same, but after an outage it first gives nodes and pins time to come back.
  kNone,     ///< Nothing, so that it answers while the directory is out too.
};

/// A node's answer to kSweep.
struct NodeLoad {
  QuotaUsage memory;
  QuotaUsage disk;
  /// The bytes that it has yet to receive of the copies that it is making.
  uint64_t incoming = 0;
};

/// The arguments of kCopy, after the record.
struct CopyOrder {
  Arc arc = {};
  /// The share that the new one goes before in the record. If there is none such, it goes last.
  NodeId before_node{};
  Arc before_arc = {};
  /// 1 if that share then goes last, where it is surplus.
  uint32_t supersedes = 0;
  /// 1 if other versions' spare copies give way to it.
  uint16_t displaces = 0;
  /// 1 if it runs at full speed, whoever else is reading.
  uint16_t urgent = 0;
};

/// A part of the answer to kShares.
struct HeldShare {
  Arc arc;
  /// 1 if another node may drop its own copy on the strength of this one.
  uint16_t dependable = 0;
  /// 1 if the node will have it again after a restart.
  uint16_t survives_restart = 0;
};

/// A window is a grant on a buffer that stands in for some slots of a share, which lie in it end to
/// end. The client draws its id. It holds at most this much, or else one slot.
inline constexpr uint64_t kWindowBytes = 16 * kMiB;

/// The arguments that open a window. The slots follow, each a `uint32_t`, in rising order.
struct WindowOrder {
  uint64_t id = 0;
  ContentId content{};
  Arc arc;
};

inline std::string window_grant(uint64_t id) { return "window@" + hex(id); }
inline uint64_t slots_per_window(const Record& record) {
  return std::max<uint64_t>(1, kWindowBytes / record.extent_size);
}

}  // namespace towline::pooling
