#pragma once

#include <deque>

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/verbs/queue_pair.hpp>
#include <towline/transport/backends/verbs/resources.hpp>
#include <towline/transport/io/stall_watch.hpp>

namespace towline::verbs {

class RailLink;

/// The type of `Lease::keys` on verbs: the keys for each of the target's ports. A port that has
/// broken down has none.
using KeysByPort = std::vector<std::optional<RemoteKeys>>;

/// The type of `Batch::hold` on verbs: the batch's registrations on each rail. The posting loop
/// makes those of a far rail when that rail is first used.
using RegistrationsByRail = std::shared_ptr<std::vector<std::optional<RegisteredMemory>>>;

struct SendQueueSetup {
  size_t rail;
  size_t target_port;
  bool urgent_only;
};

/// Posts slices on one queue pair, and lands them when they complete. Work requests go out in
/// chains. Each chain costs one doorbell and one completion, which is on its last request.
/// `RailLink` has two queues for each rail, and calls them only on the posting loop.
class SendQueue : public std::enable_shared_from_this<SendQueue> {
 public:
  /// `link` must live until it has called `shut`.
  SendQueue(VerbsResources& resources, std::unique_ptr<QueuePair> pair, RailLink& link,
            SendQueueSetup setup);

  /// Sends an empty read, to learn whether the path works.
  void probe();
  /// Reaps completions, and then posts as many slices as there is room for.
  void pump();
  /// Returns true if the queue has landed a slice of more than one packet, which a probe does not
  /// test.
  bool has_carried() const { return has_carried_; }
  /// Destroys the queue pair, after which the NIC no longer touches local memory. The slices that
  /// were in flight are added to `unfinished`.
  void shut(std::pmr::vector<Slice>& unfinished);

 private:
  friend StallWatch;

  static constexpr size_t kChainPieces = 64;

  /// The newest slice, while some of it is still to be posted.
  struct SliceBeingPosted {
    SegmentCursor cursor;
    bool reads;
    const RegisteredMemory* local;
    const RemoteKeys* remote;
    /// The windows that held the last piece on each side, and most likely hold the next.
    PlacedWindow local_window = {};
    PlacedWindow remote_window = {};
    /// The last place that was written. `add_flush` reads it back.
    std::optional<KeyWindow> unflushed = {};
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

  bool busy() const { return !posted_.empty(); }
  Status reap();
  void retire(const Chain& chain);
  Status post_chains();
  /// Takes the next slice into `posting_`, if there is room and work.
  Status take_slice();
  /// Each of these three returns false if the bounce ring is full.
  bool add_piece(SliceBeingPosted& posting, Chain& chain);
  bool add_bounced(SliceBeingPosted& posting, Chain& chain, KeyWindow remote);
  bool add_flush(SliceBeingPosted& posting, Chain& chain);
  /// Finds the registration that holds the next piece. Returns false if the piece must be bounced.
  static bool locate(SliceBeingPosted& posting);
  void add_data(SliceBeingPosted& posting, Chain& chain, ibv_sge local, KeyWindow remote);
  void add_request(Chain& chain, ibv_wr_opcode opcode, ibv_sge local, KeyWindow remote);
  Status post(Chain chain);
  void fail(const Status& why);

  RailLink& link_;
  Counters& counters_;
  const SendQueueSetup setup_;
  BounceRing ring_;
  std::unique_ptr<QueuePair> pair_;
  Watch completion_watch_;
  StallWatch stalls_;

  std::pmr::deque<Slice> slices_{reserve()};
  std::optional<SliceBeingPosted> posting_;
  std::pmr::deque<Chain> posted_{reserve()};
  std::pmr::deque<BouncedBytes> bounced_{reserve()};
  size_t requests_out_ = 0;
  InFlightSlices in_flight_;
  uint64_t window_;
  const uint64_t max_message_;
  bool has_carried_ = false;
  std::array<ibv_send_wr, kChainPieces + 1> requests_{};
  std::array<ibv_sge, kChainPieces + 1> segments_{};
};

}  // namespace towline::verbs
