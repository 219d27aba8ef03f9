#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <span>

#include <towline/transport/group/rank_message.hpp>

namespace towline {

/// Holds the messages that have come from each other rank, in the order sent, until a collective
/// asks for them. Each rank's `RankMessageService` fills it on a worker thread, and `Mesh` waits on
/// it on the thread that calls the collective. Any thread may use it.
class RankMessageQueue {
 public:
  explicit RankMessageQueue(int ranks) : senders_(ranks) {}

  /// Records that `rank` has connected. Throws MismatchError if it is out of range or not new.
  void join(int rank);
  bool has_joined(int rank);
  void put(int rank, RankMessage message);
  /// Records that `rank` has disconnected, so that no more messages will come from it.
  void leave(int rank);
  /// Makes every wait fail, now and later.
  void close();

  /// Blocks until each of `ranks` has sent a message of that kind and step, and moves their bodies
  /// into `bodies`, by rank. Fails with what `failure` would return, or once `limit` has passed.
  Status collect(std::span<const int> ranks, RankMessageKind kind, const std::string& step,
                 Duration limit, std::map<int, std::string>& bodies);

  /// Returns whether such a message from `rank` is waiting to be collected.
  bool holds(int rank, RankMessageKind kind, const std::string& step);
  /// Returns a failure if the queue is closed, if another rank has reported one for `step` or a
  /// round around it, or if one of `ranks` has left.
  Status failure(std::span<const int> ranks, const std::string& step);

 private:
  struct Sender {
    bool joined = false;
    bool left = false;
    std::deque<RankMessage> messages;
  };

  /// The caller holds `mutex_`.
  Status find_failure(std::span<const int> ranks, const std::string& step) const;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Sender> senders_;
  bool closed_ = false;
};

}  // namespace towline
