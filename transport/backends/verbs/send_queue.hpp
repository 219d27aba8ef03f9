#pragma once

#include <deque>

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/verbs/queue_pair.hpp>
#include <towline/transport/backends/verbs/resources.hpp>
#include <towline/transport/io/stall_watch.hpp>

namespace towline::verbs {

/// A lease's keys: those of each of the owner's devices, but for any that has broken down.
using KeysByPort = std::vector<std::optional<RemoteKeys>>;

/// A batch's hold: its registrations on each rail. Those of a far rail are made when it is first
/// used, by the loop's thread.
using RegistrationsByRail = std::shared_ptr<std::vector<std::optional<RegisteredMemory>>>;

/// What it carries slices for.
class SendQueueOwner {
 public:
  virtual ~SendQueueOwner() = default;
  virtual Backlog& backlog() = 0;
  /// It takes slices only while its rail is among these.
  virtual Rails alive() const = 0;
  virtual void probe_returned(size_t rail) = 0;
  /// Must lead to `shut`.
  virtual void queue_failed(size_t rail, const Status& why) = 0;
};

struct SendQueueSetup {
  size_t rail;
  size_t target_port;
  bool urgent_only;
};

/// Feeds one queue pair with slices. Work requests go out in chains: one doorbell for each, and one
/// completion, on its last request. It belongs to the loop's thread.
class SendQueue : public std::enable_shared_from_this<SendQueue> {
 public:
  /// `owner` lives until it has called `shut`.
  SendQueue(VerbsResources& resources, std::unique_ptr<QueuePair> pair, SendQueueOwner& owner,
            SendQueueSetup setup);

  /// Sends an empty read, to learn whether the path works.
  void probe();
  void pump();
  /// Whether it has landed more than one packet at a time, which a probe does not show.
  bool has_carried() const { return has_carried_; }
  /// Destroys the queue pair, after which local memory is quiet, and gives up the unfinished
  /// slices.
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
    /// Where the last piece lay on each side, and most likely the next does.
    PlacedWindow local_window = {};
    PlacedWindow remote_window = {};
    /// The last place written, until it has been read back.
    std::optional<KeyWindow> unflushed = {};
  };

  /// Bytes in the bounce ring, and where a read's must go on to.
  struct BouncedBytes {
    std::span<std::byte> bytes;
    std::byte* destination;
  };

  /// x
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
  /// Starts a Posting, if there is room and work.
  Status take_slice();
  /// Each is false when the bounce ring is full.
  bool add_piece(SliceBeingPosted& posting, Chain& chain);
  bool add_bounced(SliceBeingPosted& posting, Chain& chain, KeyWindow remote);
  bool add_flush(SliceBeingPosted& posting, Chain& chain);
  /// Finds the registration that holds the next piece. False for one that must be bounced.
  static bool locate(SliceBeingPosted& posting);
  void add_data(SliceBeingPosted& posting, Chain& chain, ibv_sge local, KeyWindow remote);
  void add_request(Chain& chain, ibv_wr_opcode opcode, ibv_sge local, KeyWindow remote);
  Status post(Chain chain);
  void fail(const Status& why);

  SendQueueOwner& owner_;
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
