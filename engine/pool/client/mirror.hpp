#pragma once

#include <towline/engine/pool/client/fetcher.hpp>

namespace towline::pooling {

/// A reader's copies of what it reads with fan-out, one for each name. Readers that want the same
/// bytes of a version form a swarm, in the order that they came. Each reads from an earlier one, a
/// chunk behind it, so all finish at nearly the same time and only the first few load the nodes.
/// Any thread may use it.
class Mirrors {
 public:
  /// All three must outlive it.
  Mirrors(PeerCache& peers, Directory& directory, Fetcher& fetcher);

  /// New host memory of `size` bytes, filled by `plan` and served to later readers from the start.
  /// It replaces the name's last, unless that is the same.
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
