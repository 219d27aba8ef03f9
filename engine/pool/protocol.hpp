#pragma once

#include <towline/common/codec.hpp>
#include <towline/engine/pool/version_info.hpp>

// What a pool client asks of a node, through `Peer::call`. A request is the protocol's version, a
// Verb and its arguments. Tensors never travel here: the node names a grant, and the transport
// moves them.

namespace towline::pool_protocol {

inline constexpr std::string_view kService = "pool";
/// Covers the requests and the directory's records. Changes whenever older builds would misread
/// one.
inline constexpr uint8_t kVersion = 1;

/// Append only. A version number of 0 means the newest, or for kRemove, all.
enum class Verb : uint8_t {
  kBegin,   ///< Name, layout -> the id of a draft, whose grant is writable.
  kCommit,  ///< Draft id -> record.
  kDrop,    ///< The id of a draft or of a pinned version.
  kPin,     ///< Name, version number -> id, record, layout.
  kList,    ///< -> records.
  kRemove,  ///< Name, version number -> records.
};

/// Drawn at random, so that a restarted node's "version 1" is not taken for the old one.
enum class ContentId : uint64_t {};

inline std::string grant_name(std::string_view name, ContentId id) {
  return text(name, '@', std::hex, static_cast<uint64_t>(id));
}

inline Encoder request(Verb verb) {
  Encoder out;
  out.put(kVersion).put(verb);
  return out;
}

inline void put_record(Encoder& out, const VersionInfo& info) {
  out.put_string(info.name).put(info.version).put(info.tensors).put(info.nbytes);
}

inline VersionInfo get_record(Decoder& in) {
  return {std::string(in.get_string()), in.get<uint64_t>(), in.get<uint64_t>(), in.get<uint64_t>()};
}

}  // namespace towline::pool_protocol
