#pragma once

#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>
#include <towline/engine/pool/protocol/node_calls.hpp>

namespace towline::pooling {

/// Where a version was last found. Its shares move while readers have it open, as nodes drain, join
/// and repair. Any thread may use it.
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

/// One read's search for a version that is not where it was. It asks the nodes themselves, since a
/// pinned version may be unlisted, and the directory may be out. One thread at a time.
class ShareLocator {
 public:
  /// All three must outlive it.
  ShareLocator(PeerCache& peers, Directory& directory, LiveExtentMap& live);

  /// The shares to try.
  const ExtentMap& extent_map() const { return *extent_map_; }

  /// Looks for the shares again, and returns whether another try is worth making. It waits for up
  /// to `peer_timeout` for a node that will bring its share back.
  bool search();
  /// Gives the search its time anew.
  void note_progress();

 private:
  /// Returns whether a holder that is away may come back, or has just done so.
  bool locate();

  PeerCache& peers_;
  Directory& directory_;
  LiveExtentMap& live_;
  std::shared_ptr<const ExtentMap> extent_map_;
  /// The addresses at which the version has been seen.
  std::set<std::string> known_;
  Clock::time_point deadline_;
  int searches_ = 0;
  /// Whether the last search found some extent on no node.
  bool incomplete_ = false;
};

}  // namespace towline::pooling
