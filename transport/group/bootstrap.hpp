#pragma once

#include <towline/common/random.hpp>
#include <towline/transport/group.hpp>

namespace towline {

/// Exchanges the ranks' addresses through a Rendezvous, before they can talk to each other.
/// `Mesh`'s constructor uses one, on the thread that creates the group.
///
/// The rendezvous may hold the keys of earlier groups, some of them cut short by a crash. So rank 0
/// draws a random prefix for this group's keys. Each other rank publishes a fresh nonce, and rank 0
/// sends it the prefix under that nonce.
class Bootstrap {
 public:
  /// On every rank but 0, the constructor blocks until rank 0 has sent the prefix.
  Bootstrap(Rendezvous& rendezvous, int rank, int size, Duration limit);

  /// Returns the address on which this rank should listen so that all the others can reach it.
  /// Every rank calls this before `share_addresses`.
  std::string choose_listen();

  /// Publishes this rank's address, or why it has none, and returns every rank's.
  std::vector<std::string> share_addresses(const std::string& address, const Status& failure);

  /// Polls until `ready` is true, and can be interrupted. Throws a TimeoutError that names `rank`
  /// once the time limit for forming the group has passed.
  void await(int rank, const std::function<bool()>& ready) const;

 private:
  std::vector<std::string> all_gather(const std::string& topic, const std::string& mine);

  Rendezvous& rendezvous_;
  int rank_;
  int size_;
  Duration limit_;
  std::string prefix_ = text(random_value<uint64_t>());
  bool all_joined_ = false;
  Clock::time_point start_ = Clock::now();
};

}  // namespace towline
