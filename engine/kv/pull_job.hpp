#pragma once

#include <towline/engine/base/peer_cache.hpp>
#include <towline/engine/base/read_ahead.hpp>
#include <towline/engine/kv/page_map.hpp>
#include <towline/engine/kv/protocol.hpp>
#include <towline/engine/kv/ticket.hpp>
#include <towline/transport/io/loop.hpp>
#include <towline/transport/io/scoped_transfers.hpp>

namespace towline::kv {

/// The cache that a pull fills. It outlives every pull that is running.
struct LocalCache {
  Geometry geometry;
  Memory memory;
  CachePlace place;
  pooling::PeerCache& peers;
};

/// The arguments of one pull.
struct PullSpec {
  std::vector<PullAssignment> assignments;
  /// The request's page table, from its first token.
  Dims table;
  /// The pull fills tokens `start` up to `stop`. With no `stop`, it goes to the end of the offers.
  int64_t start = 0;
  std::optional<int64_t> stop;
  /// No page is written before this event has ended.
  std::optional<Event> gate;
  std::optional<Duration> timeout;
};

/// Fills one request's pages from its offers, a few layers at a time. `KvCache::pull` makes one.
///
/// It claims each offer, reads the layers as they become ready, and confirms the reads with the
/// offer. After a failure it zeroes whatever it has read and not confirmed.
///
/// It runs on its cache's loop, and blocks that thread only to clean up after a failure. Other
/// threads may call only `request_stop` and the const members.
class PullJob final : public Transfer::Work, public std::enable_shared_from_this<PullJob> {
 public:
  PullJob(const LocalCache& local, const std::shared_ptr<Loop>& loop, PullSpec spec)
      : local_(local), loop_(loop), spec_(std::move(spec)) {}

  /// Starts the pull. `on_end` runs on the loop, after `ended` has been set.
  void run(Loop& loop, Task on_end);
  /// Makes the pull fail with `why`, unless it has failed already.
  void stop(const Status& why);
  void request_stop() override;

  const Event& ended() const { return ended_; }
  /// Returns an event for each layer. It ends well once that layer is in place, or else fails when
  /// the pull does.
  const std::vector<Event>& layers() const { return layers_; }

 private:
  /// The pull's progress with one offer.
  struct RemoteOffer {
    PullAssignment assignment;
    Event dialed;
    std::optional<Peer> peer = {};
    /// The requests whose replies are awaited. `confirmation` is a ConfirmReads or a FinishPull.
    std::optional<rpc::PendingReply<ClaimReply>> claim = {};
    std::optional<rpc::PendingReply<ReadyLayers>> next_layer = {};
    std::optional<Event> confirmation = {};
    /// The page map is made from the claim's reply.
    std::optional<PageMap> map = {};
    /// This counts the offer's own layers.
    ReadyLayers ready = 0;
  };

  /// One layer's reads, from all of the offers.
  struct LayerTransfers {
    ScopedTransfers reads;
    uint64_t nbytes = 0;
  };

  /// Does whatever has become possible. It runs each time that an awaited event ends.
  void advance();
  void post_after(const Event& event, Task task) const;
  void wake_after(const Event& event);
  template <class Request>
  rpc::PendingReply<typename Request::Reply> ask(const RemoteOffer& offer, const Request& request);

  /// Claims the offer once it has been dialed, and then keeps asking for its next layer.
  void poll_offer(RemoteOffer& offer);
  /// Returns how many of the offer's layers must be ready for this cache to have all of its own.
  ReadyLayers awaited_layers(const RemoteOffer& offer) const;
  /// Returns true if the offer holds up the cache's layer no longer.
  bool is_ready(const RemoteOffer& offer, size_t layer) const;
  FinishPull finish_request(const RemoteOffer& offer) const;
  void map_pages(RemoteOffer& offer, const ClaimReply& claimed);
  /// Finishes the layers that have been confirmed, and asks to confirm those that have landed
  /// since.
  void confirm();
  void fill_window();
  LayerTransfers start_layer(size_t layer);

  /// Stops the reads. Once they have ended, it tells the offers, wipes the pages and ends the pull.
  void wind_down();
  void send_failure(const RemoteOffer& offer) const;
  void wipe();
  void end();

  const LocalCache& local_;
  const std::weak_ptr<Loop> loop_;
  PullSpec spec_;
  const Event ended_;
  const std::vector<Event> layers_ = std::vector<Event>(local_.geometry.layers());

  std::vector<RemoteOffer> offers_;
  std::optional<int64_t> offered_tokens_;
  /// The layers that are being read. A layer leaves the window once it has been confirmed.
  ReadAhead<LayerTransfers> window_{layers_.size()};
  /// The number of layers whose reads have begun, with any layer that threw as it was started.
  size_t layers_started_ = 0;
  /// The number of layers, from the window's first, that the awaited confirmations cover.
  size_t confirming_ = 0;
  /// True once those confirmations are the FinishPull requests.
  bool finishing_ = false;
  Status failure_;
  std::optional<Timer> deadline_;
  /// Keeps the loop from stopping until the pull has ended.
  std::shared_ptr<void> running_;
  Task on_end_;
};

}  // namespace towline::kv
