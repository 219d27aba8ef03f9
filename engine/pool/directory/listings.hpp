#pragma once

#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/directory/keys.hpp>

namespace towline::pooling {

/// The directory as one node uses it: to follow the versions that it holds, to enter its shares in
/// their records, and to list them again after the directory has lost them. Any thread may use it.
class Listings {
 public:
  using Revision = KeyStore::Revision;

  /// `directory` must outlive it.
  Listings(Directory& directory, NodeId self)
      : directory_(directory), store_(directory.store()), self_(self) {}

  /// Returns when a key in `folder` has changed since the revision that the last call gave.
  Revision await_change(const char* folder, Revision seen);

  /// While this stays the same, the directory has not restarted, so no pin has been lost.
  struct NodeRegistration {
    Epoch epoch = Epoch::kNone;
    /// That of the node's own key, or 0 while it is absent.
    Revision member = 0;

    bool operator==(const NodeRegistration&) const = default;
  };
  struct DirectoryChanges {
    NodeRegistration registration;
    Revision revision = 0;
    /// The buckets in which a version has changed.
    std::vector<uint8_t> buckets;
  };
  /// It begins an epoch if the store has none.
  DirectoryChanges changes_since(Revision seen);

  /// What the directory has of one content.
  struct ContentStatus {
    std::optional<VersionRecord> listed;
    /// That of the record.
    Revision revision = 0;
    bool pinned = false;
  };
  static constexpr size_t kMaxUses = KeyStore::kMaxBatch / 2 - 1;
  /// For at most `kMaxUses` versions. Nothing if the registration has changed, or if one of them
  /// changed while it was being read.
  std::optional<std::vector<ContentStatus>> uses_of(std::span<const VersionRecord* const> versions,
                                                    NodeRegistration registration);

  /// Replaces the record, unless it has changed since `revision`.
  bool update(const VersionRecord& record, Revision revision);

  /// Lists again a version that the directory does not have, unless it was removed, which gives
  /// false. Versions that were published later under numbers no higher move above it.
  bool announce(VersionRecord record);
  /// Tells a directory that has lost its keys that this version was removed.
  void retract(const VersionRecord& record);

  /// Lists a checkpoint that the node was started with, unless the pool has had it before.
  /// `ordinal` tells apart the node's checkpoints of one name. With a `number`, a directory that
  /// has never heard of it lists it under that. Returns its number, or 0 if it has been removed.
  uint64_t offer(VersionRecord record, const Directory::LeasedKey& pin, uint64_t ordinal,
                 uint64_t number);

 private:
  /// Renumbers what must lie above `record`. False if there is none such.
  bool renumber_later_versions(const VersionRecord& record, Epoch epoch,
                               const keys::Found& history);

  Directory& directory_;
  KeyStore& store_;
  const NodeId self_;
};

}  // namespace towline::pooling
