#pragma once

#include <towline/engine/pool/client/fetcher.hpp>
#include <towline/engine/pool/directory/key_table.hpp>
#include <towline/engine/pool/directory/listings.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/node/data_folder.hpp>
#include <towline/engine/pool/node/share_table.hpp>

namespace towline::pooling {

/// What the parts of one node share. Any thread may use it.
struct NodeContext {
  /// It listens at once. With no pool `joined`, the directory is embedded.
  NodeContext(AgentOptions options, uint64_t capacity, std::unique_ptr<DataFolder> data,
              const std::optional<PoolAddress>& joined);

  /// The pool's nodes as the sweeper last saw them.
  std::shared_ptr<const std::vector<NodeRecord>> members() const;
  void set_members(std::vector<NodeRecord> nodes);
  /// The addresses of `record`'s shares at which a member is staying.
  std::set<std::string> staying_addresses(const VersionRecord& record) const;

  /// The node's sealed shares of a version.
  std::vector<ShareStatus> held_shares(ContentId content) const;

  /// Throws once the node is leaving.
  void check_open() const;
  /// Throws ResourceError if the node has none.
  DataFolder& data_folder() const;

  const std::unique_ptr<DataFolder> folder;
  const Agent agent;
  const NodeRecord self;
  const Duration period;
  /// How long another node has to answer a small request.
  const Duration reply_timeout;
  /// Null unless the directory is embedded here.
  const std::shared_ptr<KeyTable> table;
  PeerCache peers;
  Directory directory;
  Listings listings;
  Fetcher fetcher;
  Quota memory;
  ShareTable shares;
  std::atomic<bool> leaving = false;

  // These are as in NodeReport.
  std::atomic<uint64_t> repairing = 0;
  std::atomic<uint64_t> copied = 0;
  std::atomic<uint64_t> served_from_disk = 0;
  std::atomic<uint64_t> mended_extents = 0;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const std::vector<NodeRecord>> members_;
};

}  // namespace towline::pooling
