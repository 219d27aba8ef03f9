#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/memory/reduction.hpp>
#include <towline/transport/options.hpp>
#include <towline/transport/window.hpp>

namespace towline {

class Mesh;

/// A key-value store that all ranks can reach, such as c10d's. Groups can form on it one after
/// another.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Returns the key's value, or nothing if it has not been set. It does not wait for the key.
  virtual std::optional<std::string> find(const std::string& key) = 0;
};

struct GroupOptions {
  /// If `agent.listen` is left at its default, it becomes loopback when all ranks share a host. If
  /// they do not, it becomes the interface that leads to MASTER_ADDR, or failing that every
  /// interface.
  AgentOptions agent = {};
  /// The time to wait for a rank that is alive and does not come. A dead or frozen rank is an error
  /// after the agent's `peer_timeout`.
  Duration timeout = std::chrono::minutes(10);
  /// This rank's GPU. If it is given, a collective goes by NCCL when all its tensors are on the
  /// ranks' GPUs. Either all ranks give one, or none does. After a failure in NCCL, collectives go
  /// on over the transport.
  Device* nccl = nullptr;
};

/// Ranks that call the same collectives in the same order.
///
/// A collective returns once it is complete on every rank. If it fails on one, or they did not make
/// the same call, it throws on all, and they can go on to the next. Its destinations are then
/// undefined. (A rank that dies at the very end of one may fail it on some ranks and the next on
/// the rest.) Errors name ranks by their numbers in the whole group.
///
/// Copies are the same group. One thread at a time may use a group and its subgroups.
class Group {
 public:
  /// Blocks until all `size` ranks have met and connected.
  Group(Rendezvous& rendezvous, int rank, int size, const GroupOptions& options = {});

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  /// Returns `Peer::route` for the connection to another rank, and says what has become of NCCL.
  std::string route(int rank) const;

  /// Returns the group of these ranks, numbered in this order, or nothing on a rank that is not
  /// among them. The call involves no other rank, and the subgroup uses the same connections.
  std::optional<Group> subgroup(const std::vector<int>& ranks) const;

  void barrier() const;
  /// Works like `barrier`, but throws a MismatchError that quotes two ranks unless all ranks
  /// describe the same `call`.
  void agree(const std::string& call) const;

  /// Fills every other rank's `tensors` from the root's.
  void broadcast(const TensorSet& tensors, int root) const;

  /// Returns each rank's tensors on the root, whatever their shapes, and nothing on the other
  /// ranks. They are received into `into` if the root gives a set for each rank, and otherwise into
  /// new arenas where `mine` is.
  std::vector<TensorSet> gather(const TensorSet& mine, int root,
                                std::vector<TensorSet> into = {}) const;
  /// Works like `gather`, with every rank as a root. `mine` may be this rank's own set of `into`.
  std::vector<TensorSet> all_gather(const TensorSet& mine, std::vector<TensorSet> into = {}) const;

  /// Gathers pieces that take long to make. Each rank calls `make` until it returns nothing, and
  /// each piece travels to its namesakes in the root's `places` while the next is made. Only the
  /// root calls `places`, after its first `make`, so that it can size them by its first piece.
  /// No rank waits for another's pieces before it has made its own. It does not use NCCL.
  void gather_as_made(int root, const std::function<std::optional<TensorSet>()>& make,
                      const std::function<TensorSet()>& places) const;

  /// Reduces the tensors in place. Every rank gets the same bits, since the ranks' values are
  /// combined in rank order. Half-precision types are summed in float32, and rounded once. On NCCL
  /// the order and the rounding are NCCL's.
  void all_reduce(const TensorSet& tensors, Reduction reduction = Reduction::kSum) const;

  /// Each rank names its neighbours: what it sends to them, and where it receives from them.
  /// Every rank calls it, even one with no neighbour. This thread runs `meanwhile` while the bytes
  /// travel (on NCCL, before). It must leave the group and these tensors alone.
  void exchange(const std::map<int, TensorSet>& send, const std::map<int, TensorSet>& receive,
                const std::function<void()>& meanwhile = {}) const;

  /// Runs `body`, which may call no collective but `exchange`, with one tensor for each neighbour.
  /// If every rank has NCCL on its `device`, each exchange is only queued on the current stream, as
  /// a kernel is, and this call waits for them all at its end. The ranks do not then compare their
  /// exchanges, which must match. Only a destination that is strided, or not on that GPU, is waited
  /// for at once. Call this inside a round, so that a failure in `body` reaches the other ranks.
  void run_queued(const Device* device, const std::function<void()>& body) const;

  /// Lets the ranks read each other's `mine` whenever they like, with no further collective.
  Window share(TensorSet mine) const;

  /// While the result lives, a collective from any other thread is an error, on subgroups too.
  [[nodiscard]] std::shared_ptr<void> reserve_for(std::thread::id thread) const;

  /// Stands in for the next collective on a rank that cannot make it, which then fails on the rest.
  void refuse(const Status& why) const;

  /// Runs `body` as a round. If it throws on one rank, the others throw RankError, from whichever
  /// collective they are in or from the round's end. All ranks are in step again afterwards. Inside
  /// a round, use only this group and its subgroups.
  void run(const std::function<void()>& body) const;
  /// These are the two halves of `run`. `leave_round` throws only if `outcome` is ok and the round
  /// failed.
  void enter_round() const;
  void leave_round(const Status& outcome) const;

  /// Disconnects the whole group, as dropping its last handle does. To the others, this rank has
  /// gone.
  void close() const;

 private:
  Group(std::shared_ptr<Mesh> mesh, std::vector<int> members);

  std::shared_ptr<Mesh> mesh_;
  /// The members' ranks in the whole group.
  std::vector<int> members_;
  int rank_;
};

}  // namespace towline
