#pragma once

#include <algorithm>

#include <towline/transport/group/mesh.hpp>

namespace towline {

/// One collective on one rank. `Group`'s methods each run one, on their caller's thread.
///
/// A collective is made of exchanges, and every exchange has the same two phases. First each rank
/// sends the others an offer, which says what it has called and names a grant. Then it reads or
/// writes what it wants, and says that it is done. Ranks are numbered by their place in `members`.
class Collective {
 public:
  /// The tensors that this rank offers each rank, or null. Only `send_offers` also takes an empty
  /// list, which offers nothing to anyone.
  using SendList = std::vector<const TensorSet*>;
  /// Returns the destination for what rank `from` offers, or nothing if this rank expects nothing
  /// from it. `offered` is null if that rank offers nothing.
  using Receive = std::function<std::optional<TensorSet>(int from, const Layout* offered)>;
  /// Returns this rank's next piece of a gather, or nothing after the last.
  using Make = std::function<std::optional<TensorSet>()>;

  /// Runs `body` as the members' next step. Whatever it throws is also reported to the other ranks.
  static void run(Mesh& mesh, const std::vector<int>& members,
                  const std::function<void(Collective&)>& body);

  /// Returns the step's name, which is the same on every rank and is never used again.
  const std::string& name() const { return name_; }

  /// Runs one exchange. `call` describes the collective, and must be the same on every rank.
  /// `meanwhile` runs while the bytes travel, or before they do if they go by NCCL.
  void exchange(const std::string& call, const SendList& send, const Receive& receive,
                const std::function<void()>& meanwhile = {});
  /// Runs an exchange that moves no tensors.
  void barrier(const std::string& call);
  void broadcast(const std::string& call, const TensorSet& tensors, int root);

  /// Each rank reduces its own shard of every tensor, and then all gather the shards. Every rank
  /// reduces small tensors whole, which saves an exchange. The arithmetic runs on the device that
  /// holds all of `tensors`, and otherwise on the host. `tensors` change only once everything has
  /// worked.
  void all_reduce(const TensorSet& tensors, Reduction reduction);

  /// The root's side of `Group::gather_as_made`: it grants `places` for the others to write to.
  void receive_pieces(const std::string& call, const Make& make,
                      const std::function<TensorSet()>& places);
  /// The other ranks' side of `Group::gather_as_made`.
  void send_pieces(const std::string& call, int root, const Make& make);

  /// Gives each rank's mesh an NCCL communicator. The members must be the whole group.
  void start_nccl(Device& device);
  /// Runs `body` with an `ExchangeQueue`, if every rank has NCCL on `device`. Otherwise it returns
  /// false, and has not run it.
  bool run_queued(const Device* device, const std::function<void()>& body);

 private:
  /// The tensors that another rank offers, and their destination.
  struct IncomingTensors {
    int from;
    std::string grant;
    Layout offered;
    TensorSet into;
  };

  Collective(Mesh& mesh, const std::vector<int>& members)
      : mesh_(mesh),
        members_(members),
        self_(static_cast<int>(std::ranges::find(members, mesh.rank()) - members.begin())),
        name_(mesh.next_step(members)) {}

  int size() const { return static_cast<int>(members_.size()); }

  /// Starts the next exchange: grants the tensors of `send`, and tells the other ranks.
  void send_offers(const std::string& call, const SendList& send = {}, bool writable = false);
  /// Waits for every rank's offer. Throws MismatchError unless all have made the same call.
  std::vector<CollectiveOffer> collect_offers(const std::string& call);
  /// Waits until every rank is done, and then revokes the exchange's grants.
  void finish_exchange();
  /// Sends one message to every other rank, and returns the bodies of theirs, by rank.
  std::map<int, std::string> swap_messages(RankMessageKind kind, std::string_view body);
  /// Runs `body`, which deals with rank `other`, and makes any error name the rank that caused it.
  void attribute_to(int other, const std::function<void()>& body, std::string_view way = "from");

  // These are in on_nccl.cpp.

  /// Asks every rank whether it can use NCCL for this exchange. Returns null unless all have a
  /// communicator, and `fits` is true of its GPU. If the step fails after that, the communicator is
  /// aborted, since it may hold half a message.
  std::shared_ptr<nccl::Communicator> agree_on_nccl(const std::function<bool(Device&)>& fits);
  /// Moves an exchange's tensors. Returns false, with nothing moved, unless all of every rank's are
  /// on its communicator's GPU.
  bool exchange_on_nccl(const SendList& send, std::span<const IncomingTensors> incoming);
  /// Reduces `flat`, which is scratch memory. Returns false, with nothing reduced, unless every
  /// rank's is on its communicator's GPU and NCCL takes its dtypes.
  bool all_reduce_on_nccl(const std::string& call, const TensorSet& flat, Reduction reduction);
  /// Returns a check that throws once the step has failed elsewhere, a rank has gone, or the
  /// group's timeout has passed.
  nccl::Communicator::AbortCheck abort_check();
  void drop_nccl(std::string_view why);

  Mesh& mesh_;
  const std::vector<int>& members_;
  /// This rank's place in `members_`.
  const int self_;
  const std::string name_;
  int exchanges_ = 0;
  /// The step name of the exchange under way. It starts with `name_`.
  std::string exchange_name_;
  /// True while this rank has said that it can use NCCL, and awaits the others' answers.
  bool offered_nccl_ = false;
  /// True once all ranks have agreed to use NCCL in this step.
  bool used_nccl_ = false;
  /// These are revoked only after a failure has been reported, so readers learn the cause first.
  std::vector<Grant> grants_;
};

}  // namespace towline
