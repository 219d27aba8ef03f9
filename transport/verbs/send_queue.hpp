#pragma once

#include <deque>

#include <towline/transport/backend.hpp>
#include <towline/transport/stall_watch.hpp>
#include <towline/transport/verbs/bounce_ring.hpp>
#include <towline/transport/verbs/queue_pair.hpp>
#include <towline/transport/verbs/remote_keys.hpp>

namespace towline::verbs {

/// A batch that is being cut into work requests. Once submitted, it belongs to the loop's thread.
class Job {
 public:
  explicit Job(Batch batch) : batch_(std::move(batch)) {}

  /// Registers the allocations that are too large to bounce. They are registered whole, so that any
  /// later view of them is found in the cache.
  void register_local(Device& device);

  /// Does nothing the second time.
  void end(Status status);

 private:
  friend class SendQueue;

  bool has_pieces() const { return failure_.ok() && !cursor_.done(); }
  bool all_posted() const { return !has_pieces() && !unflushed_; }

  Batch batch_;
  Plan::Cursor cursor_{batch_.plan};
  Memory::Locator local_{batch_.local};
  RegisteredMemory registered_;
  /// The last place written, until it has been read back.
  std::optional<RemoteKeys::Window> unflushed_;
  size_t chains_out_ = 0;
  Status failure_;
  bool ended_ = false;
};

/// Feeds one queue pair with jobs, in order. Work requests go out in chains: one doorbell for each,
/// and one completion, on its last request. Its state belongs to the loop's thread; any thread may
/// call it.
class SendQueue : public std::enable_shared_from_this<SendQueue> {
 public:
  SendQueue(Loop& loop, std::unique_ptr<QueuePair> pair, Counters& counters, Duration patience,
            std::function<void(Status)> on_failure);

  void submit(const std::shared_ptr<Job>& job);
  /// Posts no more of `job`, which ends once the chains already posted are complete.
  void cancel(const std::shared_ptr<Job>& job, Status why);
  void close(Status why);

 private:
  friend StallWatch;

  static constexpr size_t kChainRequests = 64;

  /// Bytes in the bounce ring, and where a read's must go on to.
  struct Bounced {
    std::span<std::byte> bytes;
    std::byte* destination;
  };

  struct Chain {
    std::shared_ptr<Job> job;
    size_t requests = 0;
    uint64_t bytes = 0;
    std::vector<Bounced> bounced = {};
  };

  bool busy() const { return !posted_.empty(); }
  void pump();
  Status reap();
  Status post_chains();
  bool add_piece(Chain& chain);
  bool add_flush(Chain& chain);
  void add_request(Chain& chain, ibv_wr_opcode opcode, ibv_sge local, RemoteKeys::Window remote);
  BounceRing::Space bounce(uint64_t size);
  static void settle(Job& job);
  void fail(const Status& why);
  void shut(const Status& why);

  Loop& loop_;
  Counters& counters_;
  std::function<void(Status)> on_failure_;
  /// Before the pair, so that the pair is destroyed first.
  std::optional<BounceRing> ring_;
  std::unique_ptr<QueuePair> pair_;
  Watch signal_;
  StallWatch stalls_;
  Status closed_;

  std::deque<std::shared_ptr<Job>> unposted_;
  std::deque<Chain> posted_;
  size_t requests_out_ = 0;
  uint64_t bytes_out_ = 0;
  std::vector<uint64_t> completed_;
  std::array<ibv_send_wr, kChainRequests> requests_{};
  std::array<ibv_sge, kChainRequests> segments_{};
};

}  // namespace towline::verbs
