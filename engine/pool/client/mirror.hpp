#pragma once

#include <towline/engine/pool/client/fetcher.hpp>

namespace towline::pooling {

/// Holds a reader's mirrors: host copies of what it read with fan-out, one for each name. Readers
/// that want the same bytes of a version form a swarm, in the order that they came. Each reads from
/// an earlier one, a chunk behind it, so all finish at nearly the same time and only the first few
/// load the nodes. `Weights::fan_out` calls it on the user's thread, and any thread may use it.
class Mirrors {
 public:
  /// `peers`, `directory` and `fetcher` must outlive this object.
  Mirrors(PeerCache& peers, Directory& directory, Fetcher& fetcher);

  /// Returns `size` bytes of host memory, filled by `plan`. Later readers can read each chunk as
  /// soon as it lands. The new mirror replaces the name's last one, or reuses it if the bytes are
  /// the same.
  Memory fill(const std::shared_ptr<LiveExtentMap>& extent_map, const Plan& plan, uint64_t size);

  void clear();

 private:
  class Mirror;
  class ChunkProgress;
  class MirrorService;

  PeerCache& peers_;
  Directory& directory_;
  Fetcher& fetcher_;
  const std::shared_ptr<ChunkProgress> progress_;
  std::once_flag served_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Mirror>> by_name_;
};

}  // namespace towline::pooling
