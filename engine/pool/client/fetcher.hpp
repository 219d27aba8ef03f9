#pragma once

#include <set>

#include <towline/engine/base/job_pool.hpp>
#include <towline/engine/pool/client/share_locator.hpp>
#include <towline/engine/pool/options.hpp>
#include <towline/transport/copier.hpp>

namespace towline::pooling {

/// Reads versions from all of their holders at once. A quick holder takes over extents from a slow
/// one, and what a lost holder was sending is read again from the others. Extents that no share in
/// memory can give are read last, through bounce buffers.
///
/// Weights and Mirrors call it in a client, and a node calls it to copy, gather and repair shares.
/// Any thread may use it, and one at a time may close it. The reads run on its own event loop.
class Fetcher {
 public:
  /// `peers` and `directory` must outlive the fetcher.
  Fetcher(PeerCache& peers, Directory& directory);
  ~Fetcher() { close(); }

  /// Starts a read. `plan` goes from the version's offsets to those of `into`. If the bytes
  /// are on this host and have been read before, a GPU copies them by itself, and a stream can wait
  /// for the read without the host.
  Transfer fetch(std::shared_ptr<LiveExtentMap> extent_map, const Plan& plan, Memory into,
                 ReadOptions options = {});

  /// Cancels the reads under way, and makes later ones fail.
  void close();

 private:
  class VersionRead;

  PeerCache& peers_;
  Directory& directory_;
  /// This random number picks the replica to prefer, so that readers spread over the holders.
  const uint32_t salt_;
  const std::shared_ptr<Loop> loop_;
  /// Only the loop's thread touches `running_` and `closed_`.
  std::set<std::shared_ptr<VersionRead>> running_;
  bool closed_ = false;
  /// These queue the copies from pinned shares: the first the bulk ones, and the second the urgent.
  std::unique_ptr<std::array<Copier, 2>> copiers_;
  std::once_flag has_copiers_;
  JobPool bounce_reads_{"towline-bounce", 4};
};

}  // namespace towline::pooling
