#pragma once

#include <towline/transport/group.hpp>

namespace towline {

/// What ranks learn about each other through a Rendezvous, before they can talk.
///
/// The store may hold the keys of earlier meetings, some of them cut short by a crash. So rank 0
/// draws a name for this one, and hands it to each rank under a number that that rank has just
/// drawn.
class Meeting {
 public:
  Meeting(Rendezvous& rendezvous, int rank, int size, Duration limit);

  /// Comes first. Where this rank should listen for the others, wherever they turn out to be.
  std::string choose_listen();

  /// Publishes this rank's address, or why it has none, and returns every rank's.
  std::vector<std::string> share_addresses(const std::string& address, const Status& failure);

  /// Polls, subject to Ctrl-C. Throws TimeoutError, naming `rank`, when the time to meet is up.
  void await(int rank, const std::function<bool()>& ready) const;

 private:
  void learn_name();
  void welcome(int rank);
  std::vector<std::string> share(const std::string& topic, const std::string& mine);

  Rendezvous& rendezvous_;
  int rank_;
  int size_;
  Duration limit_;
  std::string name_;
  bool all_here_ = false;
  Clock::time_point start_ = Clock::now();
};

}  // namespace towline
