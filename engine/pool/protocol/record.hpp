#pragma once

#include <vector>

#include <towline/common/codec.hpp>
#include <towline/engine/pool/version_info.hpp>
#include <towline/storage/layout/layout.hpp>

// What a pool's directory stores. Every request, and every value but a Record, starts with
// `kFormat`.

namespace towline::pooling {

/// Changes whenever older builds would misread such a value or a request.
inline constexpr uint8_t kFormat = 2;

/// An Encoder that has put `kFormat`, and a Decoder that has checked it.
Encoder versioned();
Decoder past_version(std::string_view bytes);

/// Both are drawn at random, so that nothing is taken for its like from before a restart.
enum class ContentId : uint64_t {};
enum class NodeId : uint64_t {};

/// Sixteen digits, which sort as the numbers do.
std::string hex(uint64_t number);
inline std::string hex(ContentId id) { return hex(static_cast<uint64_t>(id)); }

uint64_t digest_of(std::string_view bytes);

struct NodeRecord {
  NodeId id{};
  /// Empty for the node that embeds the directory, which is wherever its clients found that.
  std::string address;
  /// The same for processes under one running kernel.
  std::string machine;

  std::string serialize() const;
  static NodeRecord parse(std::string_view bytes);
};

std::string this_machine();

/// All that is needed to find a version's bytes, but for its layout, which its holders have.
/// Its size does not grow with the tensors or the extents.
struct Record {
  struct Holder {
    NodeId id{};
    /// As in NodeRecord.
    std::string address;
    uint64_t extents = 0;
  };

  /// A record's first byte. It changes whenever older builds would misread the record or its
  /// version's layout. Records of format 2, which state no time, are read too.
  static constexpr uint8_t kRecordFormat = 3;
  static constexpr uint64_t kMaxName = 1024;
  static constexpr uint64_t kMaxExtents = 16384;

  /// Small enough that any layer lies on many nodes, and large enough to be read at full speed.
  static uint64_t extent_size_for(uint64_t nbytes);

  /// With a new id, and no number or holders yet. It counts every entry of `layout` as a tensor.
  /// Throws for a bad name.
  static Record draft(std::string name, const Layout& layout, std::string_view serialized,
                      uint64_t replicas);

  VersionInfo info;
  ContentId content{};
  uint64_t layout_digest = 0;
  uint64_t extent_size = 1;
  std::vector<Holder> holders;
  /// When publishing began, by the publisher's clock, in milliseconds since 1970. 0 is unknown.
  uint64_t published = 0;

  /// At least one.
  uint64_t extents() const { return info.nbytes == 0 ? 1 : (info.nbytes - 1) / extent_size + 1; }
  /// The grant on a holder's share.
  std::string grant() const { return text(info.name, '@', hex(content)); }
  /// "version 3 of 'gpt2'".
  std::string describe() const { return text("version ", info.version, " of ", quote(info.name)); }

  std::string serialize() const;
  /// Throws FormatError unless the holders have each extent `replicas` times.
  static Record parse(std::string_view bytes);
};

}  // namespace towline::pooling
