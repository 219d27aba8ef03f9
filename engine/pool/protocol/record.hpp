#pragma once

#include <functional>
#include <set>
#include <vector>

#include <towline/engine/base/pool_format.hpp>
#include <towline/engine/pool/version_info.hpp>
#include <towline/storage/layout/layout.hpp>

// These are the records of nodes and versions that a pool's directory stores. They are plain
// values, which clients and nodes use on any thread. A stored NodeRecord starts with `kFormat`, and
// a VersionRecord with a format number of its own.

namespace towline::pooling {

/// Names a version's bytes. It is drawn at random, except that a served checkpoint uses its
/// checksum.
enum class ContentId : uint64_t {};
/// A node draws a new id at each start, so that nobody assumes it still has what it held before.
enum class NodeId : uint64_t {};
/// A directory draws a new epoch whenever it begins empty, so that nodes can tell it lost its keys.
enum class Epoch : uint64_t { kNone };

inline std::string hex(ContentId id) { return hex(static_cast<uint64_t>(id)); }

/// Returns the time in milliseconds since 1970, which is how records state it.
uint64_t wall_time();

/// A node registers this record with the directory for as long as it runs.
struct NodeRecord {
  NodeId id{};
  /// The address is empty for the node that embeds the directory. Clients reach that node at the
  /// address where they found the directory.
  std::string address;
  /// This is the kernel's boot id, which is equal for all processes on one host.
  std::string machine;
  uint64_t capacity = 0;
  uint64_t disk_capacity = 0;
  /// True once the node drains. It still serves, but no other node counts on its copies.
  bool leaving = false;

  bool operator==(const NodeRecord&) const = default;

  std::string serialize() const;
  static NodeRecord parse(std::string_view bytes);
};

/// Returns this host's value for `NodeRecord::machine`.
std::string this_machine();

/// A version's extents lie on a circle that has one place for each (see extent_map.hpp). An arc is
/// a run of adjacent places, and may wrap round from the last place to the first.
struct Arc {
  uint32_t first = 0;
  uint32_t count = 0;

  auto operator<=>(const Arc&) const = default;
};

/// Holds all that is needed to find a version's bytes, except the layout, which its holders keep.
/// So the record's size does not grow with the number of tensors or extents.
struct VersionRecord {
  /// A share is one node's copy of the extents on one arc.
  struct Share {
    NodeId node{};
    /// The address is empty for the node that embeds the directory.
    std::string address;
    Arc arc;
    /// True if the node will have these bytes again after a restart, so that readers wait for it.
    bool survives_restart = false;
    /// True if some of its extents have failed their checksums. It does not count as a copy then.
    bool damaged = false;

    bool operator==(const Share&) const = default;
  };

  /// This is a record's first byte. It changes whenever older builds would misread the record or
  /// its version's layout. Formats 2 to 4 are read too, and a record that has no tags and takes no
  /// part in deltas is written as format 4.
  static constexpr uint8_t kRecordFormat = 5;
  /// The most bytes in all of a version's tags, which every listing and node carries.
  static constexpr uint64_t kMaxTagBytes = 4096;
  static constexpr uint64_t kMaxName = 1024;
  static constexpr uint64_t kMaxExtents = 16384;

  /// Returns the extent size for a version of `nbytes`. Extents are small enough that any layer
  /// lies on many nodes, and large enough to be read at full speed.
  static uint64_t extent_size_for(uint64_t nbytes);

  /// Returns a record with a new content id, and no number or shares yet. It counts every entry of
  /// `layout` as a tensor. Throws InvalidArgumentError for a bad name, or for no replicas.
  static VersionRecord draft(std::string name, const Layout& layout, std::string_view serialized,
                             uint64_t replicas);

  VersionInfo info;
  ContentId content{};
  uint64_t layout_digest = 0;
  uint64_t extent_size = 1;
  /// The shares are in order of precedence: where an extent has too many copies, the later ones go.
  std::vector<Share> shares;
  /// Publishing began at this `wall_time`, by the publisher's clock. It is 0 if that is unknown.
  uint64_t published = 0;
  /// This is the epoch of the directory that numbered the version, or kNone for a draft.
  Epoch epoch = Epoch::kNone;
  /// True if the nodes keep a second copy while they have room for it.
  bool spare_copy = false;
  /// True if a node was started with the version, or adopted it. Its shares are then neither moved
  /// nor trimmed.
  bool adopted = false;
  /// True if the version was published with `delta`, so that later ones are likely to be too.
  bool delta = false;
  /// The version of the same layout against which nodes keep this one's changes, or 0.
  ContentId previous{};

  /// Returns the number of extents. Even an empty version has one.
  uint64_t extents() const { return info.nbytes == 0 ? 1 : (info.nbytes - 1) / extent_size + 1; }
  Arc whole() const { return {0, static_cast<uint32_t>(extents())}; }
  /// Throws FormatError unless `sound` is true.
  void check(bool sound) const;
  /// Throws FormatError unless `arc` lies on this version's circle.
  Arc checked(Arc arc) const;
  /// Returns how many copies the nodes keep if they have room.
  uint64_t wanted_copies() const { return std::max<uint64_t>(info.replicas, spare_copy ? 2 : 1); }
  /// Returns a copy of the record with only the shares that `keep` accepts.
  VersionRecord where(const std::function<bool(const Share&)>& keep) const;

  /// Returns the addresses of the nodes that hold shares.
  std::set<std::string> addresses() const;

  /// Returns the name of the grant under which a node exposes its share on `arc` from memory.
  std::string grant(Arc arc) const {
    return text(info.name, '@', hex(content), '/', arc.first, '+', arc.count);
  }
  /// Returns a phrase for messages, such as "version 3 of 'gpt2'".
  std::string describe() const {
    return text(info.version == 0 ? "a draft" : text("version ", info.version), " of ",
                quote(info.name));
  }

  std::string serialize() const;
  /// Throws FormatError, or MismatchError for a format that this build does not know.
  static VersionRecord parse(std::string_view bytes);
};

}  // namespace towline::pooling
