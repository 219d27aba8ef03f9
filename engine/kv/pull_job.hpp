#pragma once

#include <deque>

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/kv/ticket.hpp>

namespace towline::kv {

/// Fills one request's pages from its offers, a few layers at a time. It belongs to its cache's
/// loop, and blocks that only to clear up after a failure. Only the const members and
/// `request_stop` are for other threads.
class PullJob final : public Transfer::Work, public std::enable_shared_from_this<PullJob> {
 public:
  /// What a cache lends its pulls. It outlasts their runs.
  struct Home {
    Geometry geometry;
    Memory memory;
    Heads heads;
    int64_t rank;
    pooling::PeerCache& roster;
  };

  struct Order {
    std::vector<Errand> errands;
    Dims table;
    int64_t start = 0;
    /// With none, as many as were offered.
    std::optional<int64_t> stop;
    std::optional<Event> gate;
    std::optional<Duration> timeout;
  };

  PullJob(const Home& home, const std::shared_ptr<Loop>& loop, Order order);

  /// `on_end` runs on the loop, once `ended` has.
  void run(Loop& loop, Task on_end);
  void stop(const Status& why);
  void request_stop() override;

  const Event& ended() const { return ended_; }
  /// Each ends well once that layer is in place, or else when `ended` fails.
  const std::vector<Event>& layers() const { return layers_; }

 private:
  /// A request whose answer is awaited.
  struct Question {
    Event answered;
    std::shared_ptr<std::string> answer;
  };

  struct Source {
    Errand errand;
    Event dialed;
    std::optional<Peer> peer = {};
    /// Claim and Await, one at a time.
    std::optional<Question> question = {};
    std::optional<Question> confirmation = {};
    std::optional<PageMap> map = {};
    uint64_t ready = 0;
  };

  struct Flight {
    std::vector<Transfer> reads;
    uint64_t nbytes = 0;
  };

  void advance();
  void post_after(const Event& event, Task task) const;
  void wake_after(const Event& event);
  Question ask(const Source& source, const std::string& request);
  /// The answer, once it has come. Throws a refusal.
  static std::optional<std::string> collect(std::optional<Question>& question);

  void consult(Source& source);
  void take_claim(Source& source, std::string_view answer);
  void confirm();
  void launch();
  std::string finish_request(const Source& source) const;

  void wind_down();
  void give_up(const Source& source) const;
  void wipe();
  void end();

  const Home& home_;
  const std::weak_ptr<Loop> loop_;
  Order order_;
  const Event ended_;
  const std::vector<Event> layers_;

  std::vector<Source> sources_;
  std::optional<int64_t> offered_;
  /// The layers from `settled_` on that have been started. They count once they are confirmed.
  std::deque<Flight> flights_;
  size_t settled_ = 0;
  /// How many of the flights the confirmations that are awaited vouch for.
  size_t confirming_ = 0;
  /// Whether those end the pull.
  bool finishing_ = false;
  Status failure_;
  std::optional<Timer> deadline_;
  std::shared_ptr<void> running_;
  Task on_end_;
};

}  // namespace towline::kv
