#pragma once

#include <algorithm>

#include <towline/transport/group/mesh.hpp>

namespace towline {

/// One collective on one rank. Every collective is the same two rounds of letters: each rank offers
/// grants and says what it has called; and when it has read or written what it wants, it says so.
/// Ranks are numbered as in `members`.
class Step {
 public:
  /// Where to put what a rank offers, which may be null; or nothing, to leave it.
  using Receive = std::function<std::optional<TensorSet>(int from, const Layout* offered)>;

  /// What another rank offers, and where it is to go.
  struct Arrival {
    int from;
    std::string grant;
    Layout offered;
    TensorSet into;
  };

  /// Whether this rank's part could be moved by NCCL on that GPU.
  using Fits = std::function<bool(Device&)>;

  /// The next piece of a gather, if there is one.
  using Make = std::function<std::optional<TensorSet>()>;

  /// Runs `body` as the members' next step. Whatever it throws is also reported to the others.
  static void take(Mesh& mesh, const std::vector<int>& members,
                   const std::function<void(Step&)>& body);

  /// `call` describes the collective, and must be the same on every rank. `send` has what each rank
  /// is offered, or null. A body may trade more than once.
  void trade(const std::string& call, const std::vector<const TensorSet*>& send,
             const Receive& receive, const std::function<void()>& meanwhile = {});
  /// A trade of nothing.
  void meet(const std::string& call);
  /// The root's side of `Group::gather_as_made`, and the others'.
  void take_deliveries(const std::string& call, const Make& make,
                       const std::function<TensorSet()>& places);
  void deliver(const std::string& call, int root, const Make& make);

  /// The same on every rank, and no other step's.
  const std::string& name() const { return name_; }
  const std::vector<int>& members() const { return members_; }
  /// This rank's place among them.
  int self() const { return self_; }
  bool could_reduce_on_nccl() const {
    return mesh_.started_nccl() && std::ssize(members_) == mesh_.size();
  }

  /// In a trade, a further round of letters. Null unless every rank `fits` and has a communicator.
  /// If the step then fails, the communicator is aborted, since it may hold half a message.
  std::shared_ptr<nccl::Communicator> agree_on_nccl(const Fits& fits);
  /// The same in place of a trade. Unless it is null, end with `finish_part`.
  std::shared_ptr<nccl::Communicator> start_part_on_nccl(const std::string& call, const Fits& fits);
  void finish_part();
  /// Throws once the step has failed elsewhere, a rank has gone, or the group's timeout has passed.
  nccl::Communicator::Watch watch();

 private:
  struct Offer {
    std::string call;
    std::string grant;
    std::string layout;
  };

  Step(Mesh& mesh, const std::vector<int>& members)
      : mesh_(mesh),
        members_(members),
        self_(static_cast<int>(std::ranges::find(members, mesh.rank()) - members.begin())),
        name_(mesh.next_step(members)) {}

  /// Starts the next part.
  void post_offers(const std::string& call, const std::vector<const TensorSet*>& send,
                   bool writable = false);
  std::vector<Offer> collect_offers(const std::string& call);
  void receive_all(const std::vector<Offer>& offers, const std::vector<const TensorSet*>& send,
                   const Receive& receive, const std::function<void()>& meanwhile);
  void read_all(std::span<const Arrival> arrivals, const std::function<void()>& meanwhile);
  /// Runs `body`, and puts what it throws down to the right rank.
  void concerning(int other, const std::function<void()>& body, std::string_view way = "from");
  void drop_nccl(std::string_view why);
  std::map<int, std::string> swap_letters(Letter::Kind kind, const std::string& body);

  Mesh& mesh_;
  const std::vector<int>& members_;
  const int self_;
  const std::string name_;
  int trades_ = 0;
  /// The name of the trade under way.
  std::string part_;
  /// Whether it has said that it can use NCCL and awaits the others' word; and whether all could.
  bool offered_nccl_ = false;
  bool used_nccl_ = false;
  /// Revoked only after a failure has been reported, so that readers learn the cause first.
  std::vector<Grant> grants_;
};

}  // namespace towline
