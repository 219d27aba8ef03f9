#pragma once

#include <deque>

#include <towline/transport/backends/verbs/keys.hpp>
#include <towline/transport/backends/verbs/posting_threads.hpp>
#include <towline/transport/backends/verbs/queue_pair.hpp>

namespace towline::verbs {

class Rail;

/// Posts slices on one queue pair, and lands them when they complete. Work requests go out in
/// chains. Each chain costs one doorbell and one completion, which is on its last request. A `Rail`
/// owns the queue, and it belongs to the port's posting thread.
class SendQueue final : public CompletionSink, public std::enable_shared_from_this<SendQueue> {
 public:
  /// `rail` must live until it has called `shut`.
  SendQueue(Rail& rail, std::unique_ptr<QueuePair> pair, bool urgent_only);

  /// Sends an empty read, to learn whether the path works. This is the first call.
  void probe();
  /// Posts the rest of the newest slice, or else takes and posts the next. Returns false if there
  /// was no work or no room. Throws if the rail has failed.
  bool post_slice();
  bool busy() const { return !posted_.empty(); }
  /// Destroys the queue pair, after which the NIC no longer touches local memory. The slices that
  /// were in flight are added to `unfinished`.
  void shut(std::pmr::vector<Slice>& unfinished);

 private:
  /// The newest slice, while some of it is still to be posted.
  struct SliceBeingPosted {
    SegmentCursor cursor;
    ibv_wr_opcode opcode;
    const RegisteredMemory* local;
    const RemoteKeys* remote;
    /// The windows that held the last piece on each side, and most likely hold the next.
    PlacedWindow local_window = {};
    PlacedWindow remote_window = {};
    /// The last place that was reached. After a write, `add_flush` reads it back.
    KeyWindow reached = {};
  };

  /// Some bytes in the bounce ring. For a read, `destination` is where they are copied when they
  /// arrive.
  struct BouncedBytes {
    std::span<std::byte> bytes;
    std::byte* destination;
  };

  /// Says what is finished when a chain completes. A chain in the middle of a slice finishes
  /// nothing.
  enum class ChainEnd : uint8_t { kNothing, kSlice, kProbe };

  struct Chain {
    ChainEnd ends = ChainEnd::kNothing;
    size_t requests = 0;
    size_t bounced = 0;
    Clock::time_point posted_at = {};
  };

  void complete(const ibv_wc& completion) override;
  void resume() override;
  void retire(const Chain& chain);
  /// Takes the next slice into `posting_`, if there is room and work.
  void take_slice();
  /// Finds the keys for a slice. Throws ConnectionError if the rail is at fault.
  SliceBeingPosted find_keys(const Slice& slice) const;
  /// Adds pieces to the port's chain, until it has `most` requests. These three return false if
  /// they must wait for room.
  bool add_pieces(SliceBeingPosted& posting, Chain& chain, size_t most);
  bool add_bounced(SliceBeingPosted& posting, Chain& chain);
  bool add_flush(const SliceBeingPosted& posting, Chain& chain);
  /// Finds the registration that holds the next piece. Returns false if the piece must be bounced.
  static bool locate(SliceBeingPosted& posting);
  void post(Chain chain);

  Rail& rail_;
  PostingPort& port_;
  const bool urgent_only_;
  BounceRing ring_;
  std::unique_ptr<QueuePair> pair_;
  /// The `wr_id` of this queue's requests.
  uint64_t id_ = 0;

  std::pmr::deque<Slice> slices_{reserve()};
  std::optional<SliceBeingPosted> posting_;
  std::pmr::deque<Chain> posted_{reserve()};
  std::pmr::deque<BouncedBytes> bounced_{reserve()};
  size_t requests_out_ = 0;
  InFlightSlices in_flight_;
  uint64_t window_;
};

}  // namespace towline::verbs
