#pragma once

#include <towline/engine/base/job_pool.hpp>
#include <towline/engine/pool/node/drainer.hpp>
#include <towline/engine/pool/node/page_recycler.hpp>
#include <towline/engine/store/store_server.hpp>

namespace towline::pooling {

/// Answers the requests of requests.hpp. The agent's workers call its services, and work that may
/// wait for a disk or another node runs in its own job pools. Any thread may use it.
class NodeServer {
 public:
  /// The references must outlive the server. It reserves no draft before `opens_at`.
  NodeServer(NodeContext& node, StoreServer& stores, Evictor& evictor, ShareReconciler& reconciler,
             Drainer& drainer, Clock::time_point opens_at)
      : node_(node),
        stores_(stores),
        evictor_(evictor),
        reconciler_(reconciler),
        drainer_(drainer),
        opens_at_(opens_at) {}

  /// Makes the service for one peer, which may have only the readers' token. The server must
  /// outlive the service.
  std::unique_ptr<Service> make_service(bool for_reader);

  NodeLoad load() const;
  /// Takes memory for a version, from the stores' idle slabs and from spare copies if need be.
  Quota::ChargePtr take_memory(const std::string& name, uint64_t size);

  /// Fails the requests under way, and those to come.
  void stop();

 private:
  class NodeService;

  Event sweep(SweepMode how);
  /// Does the work as a job if it `may_wait` for a disk or another node, and otherwise at once.
  std::optional<Event> run_for_draft(bool may_wait, std::function<void()> work);
  /// Adds the node's share of a draft, and fills it if it is `composed`.
  void reserve(const VersionRecord& record, std::string layout,
               const ComposeShareRequest* composed = nullptr);
  void adopt(const AdoptShareRequest& request);
  void seal(ContentId content);
  /// Returns an event that ends when the node has a whole copy that local processes can map.
  Event gather(const VersionRecord& asked, bool for_reader);
  ShareTable::MappableCopy begin_gathering(const VersionRecord& record);
  Event copy(const VersionRecord& sources, CopySpec spec);

  NodeContext& node_;
  StoreServer& stores_;
  Evictor& evictor_;
  ShareReconciler& reconciler_;
  Drainer& drainer_;
  const Clock::time_point opens_at_;
  /// The memory of bounce buffers comes on top of the node's capacity.
  Quota bounce_quota_{Quota::Medium::kMemory, 16 * kBounceBufferBytes};
  PageRecycler recycler_;
  /// This is held through `begin_gathering`, so that processes which ask together get one copy.
  std::mutex gathering_;
  // A job that waits for another node's job does so only if that job's pool is listed above its
  // own. So nodes cannot deadlock.
  JobPool comparisons_{"towline-compare", 2};
  JobPool disk_jobs_{"towline-disk", 4};
  JobPool hand_overs_{"towline-copy", 2};
  JobPool copies_{"towline-copy", 1};
  JobPool drafts_{"towline-draft", 4};
  JobPool waits_{"towline-wait", 1};
};

}  // namespace towline::pooling
