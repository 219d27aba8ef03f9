#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>

namespace towline {

/// What one rank tells another about a step: a collective, or a round. A step's name starts with
/// the name of the round that it is in.
struct Letter {
  /// The values cross the wire: append only.
  enum class Kind : uint8_t {
    kHello,    ///< Body: the sender's rank. Its first letter.
    kOffer,    ///< Body: the call, then a grant and its layout, or two empty strings.
    kDone,     ///< The sender has read all that it wanted.
    kFailure,  ///< Body: a Code, then the message.
    kFlush,    ///< Only its answer matters.
    kReady,    ///< Body: whether the sender can move its part on NCCL.
  };

  Kind kind;
  std::string step = {};
  std::string body = {};

  std::string serialize() const;
  static Letter parse(std::string_view bytes);
};

/// The letters from each rank, in the order sent. Any thread may use it.
class Inbox {
 public:
  explicit Inbox(int ranks) : senders_(ranks) {}

  /// Throws unless `rank` is in range and new.
  void join(int rank);
  bool has_joined(int rank);
  void put(int rank, Letter letter);
  /// No more letters will come from it.
  void leave(int rank);
  /// Ends every wait.
  void close();

  /// Waits for that letter from each of `ranks`, and appends their bodies. Fails when the step or a
  /// round around it has failed elsewhere, when one of them has left, or after `limit`.
  Status collect(std::span<const int> ranks, Letter::Kind kind, const std::string& step,
                 Duration limit, std::vector<std::string>& bodies);

  bool holds(int rank, Letter::Kind kind, const std::string& step);
  /// What another rank has reported about the step or a round around it.
  Status failure_of(const std::string& step);
  /// What would fail a wait for `ranks` in that step, now.
  Status trouble(std::span<const int> ranks, const std::string& step);

 private:
  struct Sender {
    enum class State : uint8_t { kAwaited, kJoined, kLeft };

    State state = State::kAwaited;
    std::deque<Letter> letters;
  };

  Status find_failure(const std::string& step) const;
  Status find_trouble(std::span<const int> ranks, const std::string& step) const;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Sender> senders_;
  bool closed_ = false;
};

}  // namespace towline
