#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/libfabric/pairing.hpp>
#include <towline/transport/backends/libfabric/poll_timer.hpp>
#include <towline/transport/backends/libfabric/resources.hpp>
#include <towline/transport/backends/libfabric/sender.hpp>
#include <towline/transport/io/stall_watch.hpp>

namespace towline::libfabric {

/// The initiator's link over libfabric. It has an endpoint on each local device, and each of those
/// can address all of the target's. `Route` calls it from any thread. Once the target has answered,
/// the endpoints belong to the backend's loop, which polls them while they have work.
///
/// A target cannot see that requests are waiting for it. So where it has to poll, the link rings a
/// doorbell for as long as it has work: it sends a byte now and then on a socket of the session.
class FabricLink final : public Link, public std::enable_shared_from_this<FabricLink> {
 public:
  FabricLink(FabricResources& resources, LinkSetup setup);

  /// Blocks until every device on both sides has carried a read, or throws the reason.
  void connect();

  std::string describe() const override { return resources_.choice.describe(); }
  bool registers_memory() const override { return true; }
  std::vector<RailStatus> rails() const override;
  std::any import_keys(std::string_view keys, uint64_t size) override;
  void prepare(Batch& batch) override;
  void steer(Batch& batch, const Lease& lease) override;
  void wake(WakeScope scope) override;
  void close() override;

 private:
  friend StallWatch;

  /// The devices that serve one affinity.
  struct SteeredPairs {
    PortCosts here;
    PortCosts there;
    DevicePairs pairs;
  };

  void meet_target();
  /// Returns the pairs for memory that is equally near to all devices.
  DevicePairs even_pairs() const;
  Affinity affinity_of(const PortCosts& here, const PortCosts& there);
  const DevicePairs& pairs_of(Affinity affinity);

  bool busy() const;
  void pump();
  /// Deals the backlog's slices out to the senders in turn. Returns true if there were any.
  bool deal_slices();
  void ring_doorbell();
  void fail(const Status& why);
  void shut();

  FabricResources& resources_;
  const LinkSetup setup_;
  std::vector<TargetPort> ports_;
  /// This ends when every probe has returned, or one has failed.
  const Event probed_;
  Wakeup wakeup_;

  std::mutex mutex_;
  /// The entry for an affinity is at its number less one. Entries are only added.
  std::deque<SteeredPairs> affinities_;

  std::deque<FabricSender> senders_;
  size_t next_sender_ = 0;
  Descriptor doorbell_;
  Clock::time_point rung_at_;
  PollTimer polls_;
  StallWatch stalls_;
  /// The senders that have been idle or had a completion since the watch last saw progress.
  Rails responsive_;
  bool connected_ = false;
  bool failed_ = false;
};

}  // namespace towline::libfabric
