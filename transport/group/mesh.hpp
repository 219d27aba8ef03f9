#pragma once

#include <atomic>

#include <towline/transport/agent.hpp>
#include <towline/transport/group.hpp>
#include <towline/transport/group/bootstrap.hpp>
#include <towline/transport/group/nccl/communicator.hpp>
#include <towline/transport/group/rank_message_queue.hpp>

namespace towline {

/// The state behind a group and its subgroups: a connection to every rank, and the names of the
/// steps. Ranks are those of the whole group. One thread at a time, but for `close`.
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
  /// Not this rank's own.
  const Peer& peer(int rank) const { return peers_.at(rank); }

  /// From now on only that thread may take steps; or for no thread, any.
  void reserve_for(std::thread::id thread) { reserved_for_ = thread; }

  /// Names the next step of these ranks, as each of them will. Steps are counted within their
  /// round, so however many each rank took in one, all are in step after it.
  std::string next_step(const std::vector<int>& members);
  void enter_round(const std::vector<int>& members);
  /// Returns the round's name.
  std::string leave_round();
  /// Throws unless the innermost round is of these ranks.
  void check_in_round(const std::vector<int>& members) const;

  void send_to_all(const std::vector<int>& members, const RankMessage& message) const;
  /// That letter's body from each of the other `members`, by rank. Throws what `Inbox` fails with.
  std::map<int, std::string> collect(const std::vector<int>& members, RankMessageKind kind,
                                     const std::string& step);
  /// Whether that rank's letter is here to be collected.
  bool has_arrived(int rank, RankMessageKind kind, const std::string& step) const {
    return queue_->holds(rank, kind, step);
  }
  /// Throws if the group is closed, another rank has failed the step, or one of `members` has gone.
  void check_failure(const std::vector<int>& members, const std::string& step);
  /// Throws `failure`, whose message says which rank it is about.
  void raise(const Status& failure);
  /// Tells the other `members` that the step has failed here. If the last step ended in `raise`
  /// with this kind of failure, that is passed on. Any other is put down to this rank, under
  /// `code`.
  void report_failure(const std::vector<int>& members, const std::string& step,
                      const Status& failure, Code code);

  /// Whether the ranks ask each other, in each trade, if it can go by NCCL.
  bool started_nccl() const { return !nccl_route().empty(); }
  /// Null once it has been dropped.
  std::shared_ptr<nccl::Communicator> nccl() const;
  /// What became of it, for people.
  std::string nccl_route() const;
  void set_nccl(std::shared_ptr<nccl::Communicator> communicator, std::string route);

  void close();

 private:
  struct Round {
    std::string name;
    std::vector<int> members;  ///< Sorted.
    std::map<uint64_t, uint64_t> steps_taken = {};
  };

  Mesh(Bootstrap bootstrap, int rank, int size, GroupOptions options);
  /// Also fills in the addresses.
  Agent start_agent(Bootstrap& bootstrap, AgentOptions options);

  const int rank_;
  const Duration timeout_;
  const std::shared_ptr<RankMessageQueue> queue_;
  std::vector<std::string> addresses_;
  Agent agent_;
  std::map<int, Peer> peers_;
  /// The first stands for no round at all.
  std::vector<Round> rounds_ = std::vector<Round>(1);
  /// What `raise` has thrown since the last step began.
  Status raised_;
  std::atomic<std::thread::id> reserved_for_;
  std::once_flag closed_;
  mutable std::mutex mutex_;
  std::shared_ptr<nccl::Communicator> nccl_;
  std::string nccl_route_;
};

}  // namespace towline
