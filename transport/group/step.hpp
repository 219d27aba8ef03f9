#pragma once

#include <algorithm>

#include <towline/transport/group/mesh.hpp>

namespace towline {

/// One collective on one rank. Every collective is the same two rounds of letters: each rank offers
/// grants and says what it has called; and when it has read what it wants, it says so.
/// Ranks are numbered as in `members`.
class Step {
 public:
  /// Where to put what a rank offers, which may be null; or nothing, to leave it.
  using Receive = std::function<std::optional<TensorSet>(int from, const Layout* offered)>;

  /// Runs `body` as the members' next step. Whatever it throws is also reported to the others.
  static void take(Mesh& mesh, const std::vector<int>& members,
                   const std::function<void(Step&)>& body);

  /// `call` describes the collective, and must be the same on every rank. `send` has what each rank
  /// is offered, or null. A body may trade more than once.
  void trade(const std::string& call, const std::vector<const TensorSet*>& send,
             const Receive& receive);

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

  std::vector<Offer> swap_offers(const std::string& part, const std::string& call,
                                 const std::vector<const TensorSet*>& send);
  void read_all(const std::string& part, const std::vector<Offer>& offers,
                const TensorSet* from_self, const Receive& receive);

  Mesh& mesh_;
  const std::vector<int>& members_;
  /// This rank's place among the members.
  const int self_;
  const std::string name_;
  int trades_ = 0;
  /// Revoked only after a failure has been reported, so that readers learn the cause first.
  std::vector<Grant> grants_;
};

}  // namespace towline
