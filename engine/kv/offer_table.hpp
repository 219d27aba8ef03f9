#pragma once

#include <map>
#include <mutex>
#include <set>

#include <towline/engine/kv/geometry.hpp>
#include <towline/transport/service.hpp>

namespace towline::kv {

/// The prefill side of a hand-off: one cache's offers that have not ended. `KvCache` adds and
/// announces offers on its caller's thread, and expires them on its loop. Each decode peer's
/// `OfferService` reads and ends them on a worker thread.
///
/// Any thread may use it. It holds no handle to the agent, so a service may safely be its last
/// owner.
class OfferTable : public std::enable_shared_from_this<OfferTable> {
 public:
  explicit OfferTable(const Geometry& geometry)
      : layers_(geometry.layers()), geometry_(geometry.serialize()) {}

  /// Adds an offer. Returns its number, which by default is the next, and the event of its end.
  std::pair<uint64_t, Event> add(std::optional<uint64_t> number, Dims pages, int64_t tokens,
                                 Duration lease);
  /// Lets layers `first` up to `end` be read once `gate` has ended. If the gate fails, so does the
  /// offer.
  void announce(uint64_t number, size_t first, size_t end, const std::optional<Event>& gate);
  /// Ends the offer with `outcome`, unless it has ended already.
  void end(uint64_t number, const Status& outcome);
  /// Ends the offers whose leases have run out, and returns when the next one could run out.
  std::optional<Clock::time_point> expire_leases();
  void end_all(const Status& why);
  /// Ends every offer, and refuses new ones.
  void close(const Status& why);

  /// Makes the service that answers one peer.
  std::unique_ptr<Service> make_service();

 private:
  class OfferService;

  struct OpenOffer {
    Dims pages;
    int64_t tokens = 0;
    Duration lease;
    Clock::time_point renewed;
    std::vector<Event> ready;
    Event ended;
    /// These are the ranks that have finished, by their stage's first layer.
    std::map<int64_t, std::set<int64_t>> finished_ranks = {};
    uint64_t finished_layers = 0;
  };

  /// Renews an offer's lease, and returns the offer. Throws RevokedError if it has ended. The
  /// caller holds `mutex_`.
  OpenOffer& renew(uint64_t number);
  static void set_events(const OpenOffer& offer, const Status& outcome);

  const size_t layers_;
  const std::string geometry_;
  std::mutex mutex_;
  Status closed_;
  uint64_t last_ = 0;
  std::map<uint64_t, OpenOffer> offers_;
  /// Maps each offer that was asked for before it was made to the event that its requests wait for.
  std::map<uint64_t, Event> expected_;
};

}  // namespace towline::kv
