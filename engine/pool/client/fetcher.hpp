#pragma once

#include <set>

#include <towline/engine/base/job_pool.hpp>
#include <towline/engine/pool/client/share_locator.hpp>
#include <towline/engine/pool/options.hpp>

namespace towline::pooling {

/// Reads versions from all of their holders at once. A holder that is quick takes over extents from
/// one that is slow, and what a lost one was sending is read again from the others. What no share
/// in memory can give is read last, through windows. Any thread may use it, and one at a time may
/// close it. The reads belong to a thread of its own.
class Fetcher {
 public:
  /// Both must outlive it.
  Fetcher(PeerCache& peers, Directory& directory);
  ~Fetcher() { close(); }

  /// `plan` goes from the version's offsets to those of `into`.
  Transfer fetch(std::shared_ptr<LiveExtentMap> extent_map, const Plan& plan, Memory into,
                 ReadOptions options = {});

  /// Cancels the reads, present and future.
  void close();

 private:
  class VersionRead;

  PeerCache& peers_;
  Directory& directory_;
  /// Turns each reader to other replicas than the next.
  const uint32_t salt_;
  const std::shared_ptr<Loop> loop_;
  std::set<std::shared_ptr<VersionRead>> running_;
  bool closed_ = false;
  JobPool bounce_reads_{"towline-window", 4};
};

}  // namespace towline::pooling
