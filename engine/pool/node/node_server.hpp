#pragma once

#include <towline/engine/base/job_pool.hpp>
#include <towline/engine/pool/node/drainer.hpp>
#include <towline/engine/store/store_server.hpp>

namespace towline::pooling {

/// Answers the requests of requests.hpp. Any thread may use it.
class NodeServer {
 public:
  /// All must outlive it. It reserves nothing before `opens_at`.
  NodeServer(NodeContext& node, StoreServer& depot, Evictor& evictor, Sweeper& sweeper,
             Drainer& drainer, Clock::time_point opens_at)
      : node_(node),
        depot_(depot),
        evictor_(evictor),
        sweeper_(sweeper),
        drainer_(drainer),
        opens_at_(opens_at) {}

  /// For one peer. The server must outlive it.
  std::unique_ptr<Service> make_service(bool for_reader);

  NodeLoad load() const;
  /// Takes memory for a version, from the stores' idle slabs and from spare copies if need be.
  Quota::ChargePtr take_memory(const std::string& name, uint64_t size);

  /// Fails the requests under way, and those to come.
  void stop();

 private:
  class Requests;

  Event sweep(Sweep how);
  /// Does the work as a job if it `may_wait` for a disk or another node, and otherwise at once.
  std::optional<Event> run_for_draft(bool may_wait, std::function<void()> work);
  bool may_wait_to_reserve(const Record& record) const;
  void reserve(const Record& record, std::string layout);
  void seal(ContentId content);
  /// Ends when the node has a whole copy.
  Event gather(const Record& asked, bool for_reader);
  ShareTable::Whole begin_gathering(const Record& record);
  Event copy(const Record& sources, CopyOrder order);
  std::string describe_shares(ContentId content) const;

  NodeContext& node_;
  StoreServer& depot_;
  Evictor& evictor_;
  Sweeper& sweeper_;
  Drainer& drainer_;
  const Clock::time_point opens_at_;
  /// The windows' memory comes on top of the node's capacity.
  Quota windows_{Quota::Medium::kMemory, 16 * kWindowBytes};
  /// Held through `begin_gathering`, so that processes which ask together get one copy.
  std::mutex gathering_;
  // Jobs wait for other nodes' jobs only in the pools above their own, so they cannot deadlock.
  JobPool window_jobs_{"towline-disk", 4};
  JobPool hand_overs_{"towline-copy", 2};
  JobPool copies_{"towline-copy", 1};
  JobPool drafts_{"towline-draft", 4};
  JobPool waits_{"towline-wait", 1};
};

}  // namespace towline::pooling
