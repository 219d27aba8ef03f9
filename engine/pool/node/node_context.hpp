#pragma once

#include <towline/engine/pool/client/fetcher.hpp>
#include <towline/engine/pool/directory/key_table.hpp>
#include <towline/engine/pool/directory/listings.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/node/data_folder.hpp>
#include <towline/engine/pool/node/share_table.hpp>

namespace towline::pooling {

/// Holds the state that the parts of one node share. PoolNode owns it, and NodeServer, the
/// reconciler, the repairer and the others each keep a reference. Any thread may use it.
struct NodeContext {
  /// The agent listens at once. If no pool is `joined`, this node embeds the directory.
  NodeContext(AgentOptions options, uint64_t capacity, std::unique_ptr<DataFolder> data,
              const std::optional<PoolAddress>& joined);

  /// Returns the pool's nodes as ShareReconciler last saw them. Only a change gives a new pointer.
  std::shared_ptr<const std::vector<NodeRecord>> members() const;
  void set_members(std::vector<NodeRecord> nodes);
  /// Returns the addresses of `record`'s shares at which a node is running and not draining.
  std::set<std::string> staying_addresses(const VersionRecord& record) const;

  /// Returns the status of each sealed share that the node has of a version.
  std::vector<ShareStatus> held_shares(ContentId content) const;

  /// Throws ConnectionError once the node is leaving.
  void check_open() const;
  /// Returns the data folder, or throws ResourceError if the node has none.
  DataFolder& data_folder() const;

  const std::unique_ptr<DataFolder> folder;
  const Agent agent;
  const NodeRecord self;
  /// This is `Directory::period`, the unit of the node's pauses and grace times.
  const Duration period;
  /// Another node has this long to answer a small request.
  const Duration reply_timeout;
  /// The table is null unless this node embeds the directory.
  const std::shared_ptr<KeyTable> table;
  PeerCache peers;
  Directory directory;
  Listings listings;
  Fetcher fetcher;
  Quota memory;
  ShareTable shares;
  std::atomic<bool> leaving = false;

  // NodeReport reports these counters, and says what each one counts.
  std::atomic<uint64_t> repairing = 0;
  std::atomic<uint64_t> copied = 0;
  std::atomic<uint64_t> served_from_disk = 0;
  std::atomic<uint64_t> mended_extents = 0;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const std::vector<NodeRecord>> members_;
};

}  // namespace towline::pooling
