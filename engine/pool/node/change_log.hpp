#pragma once

#include <atomic>
#include <shared_mutex>

#include <towline/engine/pool/node/resident_extents.hpp>
#include <towline/engine/pool/protocol/change_messages.hpp>

namespace towline::pooling {

/// How one extent differs from the previous version's. The offsets are the version's.
struct ExtentChanges {
  std::vector<ChangeBlock> blocks;
  /// Nothing is known of these regions but that they may have changed.
  std::vector<Region> rewritten;
};

/// What a node knows of how one version differs from the one before it. The publisher either sends
/// that, or the node compares the two versions. Any thread may use it.
class VersionDelta {
 public:
  /// `room` bounds the bytes of its blocks. Changes beyond that are kept only as rewritten regions.
  VersionDelta(const VersionRecord& record, uint64_t room)
      : from(record.previous), to(record.content), extent_size_(record.extent_size), room_(room) {}

  /// Records that the share on `arc` begins as a copy of the previous version's.
  void begin_unchanged(const VersionRecord& record, Arc arc);
  void add(std::vector<ChangeBlock> blocks, std::span<const Region> rewritten);
  /// Compares the extents of which nothing is known, if the node has both versions of them.
  void complete(const ShareTable& shares);

  /// Calls `visit` with an extent's changes, and returns its result. Returns false if they are not
  /// known.
  bool visit(uint64_t extent, const std::function<bool(const ExtentChanges&)>& visit) const;
  uint64_t bytes() const { return bytes_; }

  const ContentId from;
  const ContentId to;
  /// True once a reader has asked for these changes.
  std::atomic<bool> is_wanted = false;

 private:
  void keep(ChangeBlock block, ExtentChanges& changes);

  const uint64_t extent_size_;
  const uint64_t room_;
  std::atomic<uint64_t> bytes_ = 0;
  /// This is held while versions are compared, so that readers who ask together wait for one
  /// result.
  std::mutex comparing_;
  mutable std::shared_mutex mutex_;
  std::map<uint64_t, ExtentChanges> extents_;
};

/// The steps that lead up to one version, newest first. They outlast the removal of the versions
/// before it, but not the node's process. `HeldVersion` holds the log, which is immutable.
struct ChangeLog {
  std::vector<std::shared_ptr<VersionDelta>> steps;
};

/// Returns the log of a version that the node holds, and begins it if there is none yet. Returns
/// null for a version that follows no other. The version's own step may take an eighth of the
/// memory that its shares here do, and so may the earlier steps together.
std::shared_ptr<const ChangeLog> change_log_of(ShareTable& shares, ContentId content);

}  // namespace towline::pooling
