#pragma once

#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>
#include <towline/engine/pool/protocol/node_calls.hpp>

namespace towline::pooling {

/// Holds the extent map with which a version was last found whole. Shares move while readers have
/// the version open, as nodes drain, join and repair. A client's Weights makes one for each open
/// version, and a node makes one to copy, gather or repair a share. Fetcher's reads of that version
/// share it, and ShareLocator updates it. Any thread may use it.
class LiveExtentMap {
 public:
  explicit LiveExtentMap(VersionRecord record)
      : latest_(std::make_shared<const ExtentMap>(std::move(record))) {}

  std::shared_ptr<const ExtentMap> get() const {
    const std::scoped_lock lock(mutex_);
    return latest_;
  }
  void set(std::shared_ptr<const ExtentMap> extent_map) {
    const std::scoped_lock lock(mutex_);
    latest_.swap(extent_map);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const ExtentMap> latest_;
};

/// Searches, for one read, for a version whose shares have moved. It asks the nodes themselves,
/// since a pinned version may be unlisted, and the directory may be unreachable. Bounce reads and
/// `PoolClient::layout_of` each use one, on one thread that may block.
class ShareLocator {
 public:
  /// `peers`, `directory` and `live` must outlive the locator.
  ShareLocator(PeerCache& peers, Directory& directory, LiveExtentMap& live);

  /// Returns the shares to try next.
  const ExtentMap& extent_map() const { return *extent_map_; }

  /// Looks for the shares again, and returns whether another try is worth making. It waits for up
  /// to `peer_timeout` for a node that will bring its share back.
  bool search();
  /// Restarts the search's deadline, because the read has got further.
  void note_progress();

 private:
  /// Asks the nodes once. Returns true if an absent holder may come back, or has just done so.
  bool locate();

  PeerCache& peers_;
  Directory& directory_;
  LiveExtentMap& live_;
  std::shared_ptr<const ExtentMap> extent_map_;
  /// The version has been seen at these addresses.
  std::set<std::string> known_;
  Clock::time_point deadline_;
  int searches_ = 0;
  /// True if the last search found some extent on no node.
  bool incomplete_ = false;
};

}  // namespace towline::pooling
