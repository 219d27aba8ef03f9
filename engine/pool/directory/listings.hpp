#pragma once

#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/directory/keys.hpp>

namespace towline::pooling {

/// The directory operations that only a node needs. They follow the versions that the node holds,
/// enter its shares in their records, and list them again after the directory has lost them.
///
/// Each node has one, which it uses as it starts and then from the threads of its
/// `ShareReconciler`. Any thread may use it, and blocks until the store has answered.
class Listings {
 public:
  using Revision = KeyStore::Revision;

  /// `directory` must outlive it.
  Listings(Directory& directory, NodeId self)
      : directory_(directory), store_(directory.store()), self_(self) {}

  /// Blocks until a key in `folder` may have changed since `seen`, and returns the revision to pass
  /// next time. With a `seen` of 0 it does not wait.
  Revision await_change(const char* folder, Revision seen);

  /// Identifies the node's membership. While it stays the same, the directory has not restarted, so
  /// no pin has been lost.
  struct NodeRegistration {
    Epoch epoch = Epoch::kNone;
    /// The revision of the node's own key, or 0 while that key is absent.
    Revision member = 0;

    bool operator==(const NodeRegistration&) const = default;
  };
  struct DirectoryChanges {
    NodeRegistration registration;
    Revision revision = 0;
    /// The buckets in which a version has changed.
    std::vector<uint8_t> buckets;
  };
  /// Returns what has changed since the revision `seen`. It begins an epoch if the store has none.
  DirectoryChanges changes_since(Revision seen);

  /// The directory's state for one content.
  struct ContentStatus {
    std::optional<VersionRecord> listed;
    /// The revision of the `listed` record.
    Revision revision = 0;
    bool pinned = false;
  };
  static constexpr size_t kMaxUses = KeyStore::kMaxBatch / 2 - 1;
  /// Returns the state of each of `versions`, of which there may be at most `kMaxUses`. Returns
  /// nothing if the registration has changed, or if a version changed while it was being read.
  std::optional<std::vector<ContentStatus>> statuses_of(
      std::span<const VersionRecord* const> versions, NodeRegistration registration);

  /// Replaces the record. Returns false, and writes nothing, if it has changed since `revision`.
  bool update(const VersionRecord& record, Revision revision);

  /// Lists a version that the directory has lost, or returns false if the version was removed. A
  /// version that was published later, under a number no higher, is renumbered above it.
  bool announce(VersionRecord record);
  /// Tells a directory that has lost its keys that this version was removed.
  void retract(const VersionRecord& record);

  /// Lists a checkpoint that the node was started with, unless the pool has had it before.
  /// `ordinal` tells apart the node's checkpoints of one name. With a `number`, a directory that
  /// has never heard of it lists it under that. Returns its number, or 0 if it has been removed.
  uint64_t offer(VersionRecord record, const Directory::LeasedKey& pin, uint64_t ordinal,
                 uint64_t number);

 private:
  /// Gives numbers above `record` to the versions that were published after it. Returns false if
  /// none needs a new number.
  bool renumber_later_versions(const VersionRecord& record, Epoch epoch,
                               const keys::Found& history);

  Directory& directory_;
  KeyStore& store_;
  const NodeId self_;
};

}  // namespace towline::pooling
