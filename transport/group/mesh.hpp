#pragma once

#include <atomic>

#include <towline/transport/agent.hpp>
#include <towline/transport/group.hpp>
#include <towline/transport/group/bootstrap.hpp>
#include <towline/transport/group/nccl/communicator.hpp>
#include <towline/transport/group/rank_message_queue.hpp>

namespace towline {

class ExchangeQueue;

/// The state that a group shares with its subgroups: an agent, a connection to every rank, and the
/// counters that name steps. A step is one collective or one round, and a round is a scope of steps
/// that ends with the ranks in step again. Ranks are numbered as in the whole group.
///
/// `Group` and `Collective` call it on the thread that runs the collective. Only one thread may use
/// it at a time, except that any thread may call `close`, and `Window` calls `rank` and `peer` from
/// any thread.
class Mesh {
 public:
  Mesh(Rendezvous& rendezvous, int rank, int size, const GroupOptions& options);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh() { close(); }

  int rank() const { return rank_; }
  const Agent& agent() const { return agent_; }
  int size() const { return static_cast<int>(addresses_.size()); }
  Duration timeout() const { return timeout_; }
  /// Returns the connection to another rank. There is none to this rank itself.
  const Peer& peer(int rank) const { return peers_.at(rank); }

  /// Lets only `thread` take steps from now on. A default id lets any thread take them again.
  void reserve_for(std::thread::id thread) { reserved_for_ = thread; }

  /// Returns the name of these ranks' next step, which each of them works out alike. Steps are
  /// counted within their round, so the ranks agree again after a round, however many steps each
  /// took in it.
  std::string next_step(const std::vector<int>& members);
  void enter_round(const std::vector<int>& members);
  /// Leaves the innermost round, and returns its name.
  std::string leave_round();
  /// Throws unless the innermost round is of these ranks.
  void check_in_round(const std::vector<int>& members) const;

  void send_to_all(const std::vector<int>& members, const RankMessage& message) const;
  /// Waits for that message from each of the other `members`, and returns the bodies by rank.
  /// Throws the failure of `RankMessageQueue::collect`.
  std::map<int, std::string> collect(const std::vector<int>& members, RankMessageKind kind,
                                     const std::string& step);
  /// Returns whether that message from `rank` is waiting to be collected.
  bool has_arrived(int rank, RankMessageKind kind, const std::string& step) const {
    return queue_->holds(rank, kind, step);
  }
  /// Throws if the group is closed, another rank has failed the step, or one of `members` has gone.
  void check_failure(const std::vector<int>& members, const std::string& step);
  /// Returns whether `check_failure` would throw. Any thread may call it.
  bool has_failed(const std::vector<int>& members, const std::string& step) const {
    return !queue_->failure(members, step).ok();
  }
  /// Throws `failure` unless it is ok. Its message must already name the rank that it is about,
  /// since `report_failure` passes it on unchanged.
  void raise(const Status& failure);
  /// Tells the other `members` that the step has failed here. If `raise` threw this kind of failure
  /// during the step, that failure is passed on. Any other is reported as this rank's own, with
  /// `code`.
  void report_failure(const std::vector<int>& members, const std::string& step,
                      const Status& failure, Code code);

  /// Returns whether NCCL was ever started. If so, the ranks ask each other in each exchange
  /// whether it can go by NCCL.
  bool started_nccl() const { return !nccl_route().empty(); }
  /// Returns the communicator, or null if there is none or it has been dropped.
  std::shared_ptr<nccl::Communicator> nccl() const;
  /// Returns a line for users that names NCCL's version and GPU, or says why NCCL was dropped.
  std::string nccl_route() const;
  void set_nccl(std::shared_ptr<nccl::Communicator> communicator, std::string route);

  void close();

  /// While this is set, it takes the group's exchanges.
  ExchangeQueue* exchange_queue = nullptr;

 private:
  struct Round {
    std::string name;
    std::vector<int> members;  ///< These are sorted.
    std::map<uint64_t, uint64_t> steps_taken = {};
  };

  Mesh(Bootstrap bootstrap, int rank, int size, GroupOptions options);
  /// Starts this rank's agent, and fills in `addresses_`.
  Agent start_agent(Bootstrap& bootstrap, AgentOptions options);

  const int rank_;
  const Duration timeout_;
  const std::shared_ptr<RankMessageQueue> queue_;
  std::vector<std::string> addresses_;
  Agent agent_;
  std::map<int, Peer> peers_;
  /// The rounds that are open, outermost first. The first entry counts the steps outside any round.
  std::vector<Round> rounds_ = std::vector<Round>(1);
  /// The failure that `raise` has thrown since the last step began, if any.
  Status raised_;
  std::atomic<std::thread::id> reserved_for_;
  std::once_flag closed_;
  mutable std::mutex mutex_;
  std::shared_ptr<nccl::Communicator> nccl_;
  std::string nccl_route_;
};

}  // namespace towline
