#pragma once

#include <functional>
#include <set>
#include <vector>

#include <towline/engine/base/pool_format.hpp>
#include <towline/engine/pool/version_info.hpp>
#include <towline/storage/layout/layout.hpp>

// What a pool's directory stores. Every request, and every value but a Record, starts with
// `kFormat`.

namespace towline::pooling {

/// Names a version's bytes. It is drawn at random, or for a served checkpoint is its checksum.
enum class ContentId : uint64_t {};
/// Drawn at each start of a node, so that what it held before is not taken to be there still.
enum class NodeId : uint64_t {};
/// Drawn for each directory that begins empty.
enum class Epoch : uint64_t { kNone };

inline std::string hex(ContentId id) { return hex(static_cast<uint64_t>(id)); }

uint64_t digest_of(std::string_view bytes);

/// The time in milliseconds since 1970, as a record has it.
uint64_t wall_time();

struct NodeRecord {
  NodeId id{};
  /// Empty for the node that embeds the directory, which is wherever its clients found that.
  std::string address;
  /// The same for processes under one running kernel.
  std::string machine;
  uint64_t capacity = 0;
  uint64_t disk_capacity = 0;
  /// True once it drains. It still serves, but no other node counts on its copies.
  bool leaving = false;

  bool operator==(const NodeRecord&) const = default;

  std::string serialize() const;
  static NodeRecord parse(std::string_view bytes);
};

std::string this_machine();

/// A version's extents lie on a circle that has one place for each (see ExtentMap). An arc is some
/// neighbouring places, and may run on past the last one to the first.
struct Arc {
  uint32_t first = 0;
  uint32_t count = 0;

  auto operator<=>(const Arc&) const = default;
};

/// All that is needed to find a version's bytes, but for its layout, which its holders have.
/// Its size does not grow with the tensors or the extents.
struct VersionRecord {
  /// One node's copy of the extents on one arc.
  struct Share {
    NodeId node{};
    /// As in NodeRecord.
    std::string address;
    Arc arc;
    /// True if the node will have these bytes again after a restart, so that readers wait for it.
    bool survives_restart = false;
    /// True if some of its extents have failed their checksums. It does not count as a copy then.
    bool damaged = false;

    bool operator==(const Share&) const = default;
  };

  /// A record's first byte. It changes whenever older builds would misread the record or its
  /// version's layout. Records of formats 2 and 3 are read too.
  static constexpr uint8_t kRecordFormat = 4;
  static constexpr uint64_t kMaxName = 1024;
  static constexpr uint64_t kMaxExtents = 16384;

  /// Small enough that any layer lies on many nodes, and large enough to be read at full speed.
  static uint64_t extent_size_for(uint64_t nbytes);

  /// With a new id, and no number or shares yet. It counts every entry of `layout` as a tensor.
  /// Throws for a bad name.
  static VersionRecord draft(std::string name, const Layout& layout, std::string_view serialized,
                             uint64_t replicas);

  VersionInfo info;
  ContentId content{};
  uint64_t layout_digest = 0;
  uint64_t extent_size = 1;
  /// In order of precedence: where an extent has too many copies, the later ones go.
  std::vector<Share> shares;
  /// When publishing began, by the publisher's clock, in milliseconds since 1970. 0 is unknown.
  uint64_t published = 0;
  /// That of the directory which gave it its number, if one did.
  Epoch epoch = Epoch::kNone;
  /// True if the nodes keep a second copy while they have room for it.
  bool spare_copy = false;
  /// True if a node was started with it, or adopted it. Its shares are then neither moved nor
  /// trimmed.
  bool adopted = false;

  /// At least one.
  uint64_t extents() const { return info.nbytes == 0 ? 1 : (info.nbytes - 1) / extent_size + 1; }
  Arc whole() const { return {0, static_cast<uint32_t>(extents())}; }
  /// Throws FormatError unless `sound` is true.
  void check(bool sound) const;
  /// Throws FormatError unless `arc` lies on this version's circle.
  Arc checked(Arc arc) const;
  /// How many copies the nodes keep if they have room.
  uint64_t wanted_copies() const { return std::max<uint64_t>(info.replicas, spare_copy ? 2 : 1); }
  /// The same record with only the shares that `keep` accepts.
  VersionRecord where(const std::function<bool(const Share&)>& keep) const;

  /// The addresses of the shares.
  std::set<std::string> addresses() const;

  /// The grant on a share that is in memory.
  std::string grant(Arc arc) const {
    return text(info.name, '@', hex(content), '/', arc.first, '+', arc.count);
  }
  /// "version 3 of 'gpt2'".
  std::string describe() const {
    return text(info.version == 0 ? "a draft" : text("version ", info.version), " of ",
                quote(info.name));
  }

  std::string serialize() const;
  /// Throws FormatError, or MismatchError for a format that this build does not know.
  static VersionRecord parse(std::string_view bytes);
};

}  // namespace towline::pooling
