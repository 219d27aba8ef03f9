#pragma once

#include <map>

#include <towline/engine/pool/directory/key_store.hpp>
#include <towline/engine/pool/protocol/record.hpp>

// This file names the directory's keys and encodes their values, as docs/wire.md describes them.
// `Directory` and `Listings` use it to build their reads and writes. It keeps no shared state, so
// any thread may call it.

namespace towline::pooling::keys {

/// The items that a read found in one range.
using Found = std::vector<KeyStore::Item>;

/// This key holds the epoch, a random number that is drawn anew whenever the store has lost keys.
/// The first byte of its value gives the directory's format.
inline constexpr const char* kEpoch = "epoch";
inline constexpr const char* kNodes = "nodes/";
inline constexpr const char* kVersions = "versions/";
inline constexpr const char* kChanged = "changed/";
inline constexpr const char* kPins = "pins/";
inline constexpr const char* kReaders = "readers/";

/// Escapes `name` and appends a slash, so that one name's keys are never under another's prefix.
std::string folder(std::string_view name);

inline std::string node(NodeId id) { return kNodes + hex(static_cast<uint64_t>(id)); }
inline std::string versions_of(std::string_view name) { return kVersions + folder(name); }
inline std::string version(std::string_view name, uint64_t number) {
  return versions_of(name) + hex(number);
}
/// This key holds the name's `VersionNumbers`.
inline std::string history(std::string_view name) { return "history/" + folder(name); }
/// This key exists while the content is listed, and holds its version number.
inline std::string listed(ContentId id) { return "uses/" + hex(id) + "/!listed"; }
inline std::string pins_of(ContentId id) { return kPins + hex(id) + '/'; }
/// This key marks a content that the directory has heard of. It outlasts the version's removal, so
/// that a holder that comes back late does not list the version again.
inline std::string announced(ContentId id) { return "announced/" + hex(id) + '/'; }

/// Contents fall into 256 buckets. A bucket's key is written with every change to a version in it,
/// so that a node can find what has changed without reading all that it holds.
inline uint8_t bucket_of(ContentId id) { return static_cast<uint64_t>(id) >> 56U; }

/// The value of any key that does not hold a record.
template <class T>
struct VersionedValue {
  FormatHeader header;
  T value;
};

/// The value of a key whose presence is all that matters.
inline std::string empty_value() { return encode(FormatHeader()); }

template <class T>
std::string encode_value(const T& value) {
  return encode(VersionedValue<T>{{}, value});
}

/// Reads a value of this format or of format 2, which is the same. Throws MismatchError otherwise.
template <class T>
T decode_value(std::string_view bytes) {
  if (const auto header = decode<FormatHeader>(bytes); header.format != 2) header.check();
  return decode<VersionedValue<T>>(bytes).value;
}

inline KeyStore::Revision revision_of(const Found& found) {
  return found.empty() ? 0 : found[0].revision;
}
/// Returns the number that the key holds, or 0 if the key is absent.
inline uint64_t number_in(const Found& found) {
  return found.empty() ? 0 : decode_value<uint64_t>(found[0].value);
}
/// Returns the epoch that the key holds, or `Epoch::kNone` if it is absent. Throws MismatchError
/// for a format that this build cannot read.
Epoch epoch_in(const Found& found);

/// The numbers that a name has used. They outlast its versions, so that one number never names two
/// contents.
struct VersionNumbers {
  uint64_t last = 0;
  /// The first number that was given out by a commit to this store, and not brought by an
  /// announcement. It is 0 if there is none.
  uint64_t first_committed = 0;

  static VersionNumbers in(const Found& found) {
    return found.empty() ? VersionNumbers{} : decode_value<VersionNumbers>(found[0].value);
  }
};

/// Builds one atomic write to the store, in which no key is changed twice.
class Transaction {
 public:
  /// The most versions that one transaction may list or unlist, with room for a few other changes.
  static constexpr size_t kMaxVersions = KeyStore::kMaxBatch / 4 - 2;

  Transaction& guard(std::string key, KeyStore::Revision revision);
  Transaction& put(const std::string& key, std::string value);
  Transaction& put_history(std::string_view name, const VersionNumbers& numbers,
                           KeyStore::Revision seen);
  /// Puts the record under its number.
  Transaction& list(const VersionRecord& record);
  /// Deletes the record that `item` holds, unless that has changed. `epoch` is the store's.
  Transaction& unlist(const KeyStore::Item& item, Epoch epoch);

  /// Returns the write's revision, or nothing if a guard failed.
  std::optional<KeyStore::Revision> write(KeyStore& store) const;

 private:
  void mark_changed(ContentId content);

  std::vector<KeyStore::KeyCondition> guards_;
  std::map<std::string, std::optional<std::string>> changes_;
};

}  // namespace towline::pooling::keys
