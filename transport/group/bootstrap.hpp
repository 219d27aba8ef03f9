#pragma once

#include <towline/common/random.hpp>
#include <towline/transport/group.hpp>

namespace towline {

/// What ranks learn about each other through a Rendezvous, before they can talk.
///
/// The store may hold the keys of earlier meetings, some of them cut short by a crash. So rank 0
/// draws a name for this one, and hands it to each rank under a number that that rank has just
/// drawn.
class Bootstrap {
 public:
  Bootstrap(Rendezvous& rendezvous, int rank, int size, Duration limit);

  /// Comes first. Where this rank should listen for the others, wherever they turn out to be.
  std::string choose_listen();

  /// Publishes this rank's address, or why it has none, and returns every rank's.
  std::vector<std::string> share_addresses(const std::string& address, const Status& failure);

  /// Polls, subject to Ctrl-C. Throws TimeoutError, naming `rank`, when the time to meet is up.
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
