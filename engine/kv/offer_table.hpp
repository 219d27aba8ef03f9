#pragma once

#include <map>
#include <mutex>
#include <set>

#include <towline/engine/kv/geometry.hpp>
#include <towline/transport/service.hpp>

namespace towline::kv {

/// The offers of one cache that have not ended. Any thread may use it. It holds no handle, so a
/// service may be its last owner.
class OfferTable : public std::enable_shared_from_this<OfferTable> {
 public:
  explicit OfferTable(const Geometry& geometry)
      : layers_(geometry.layers()), geometry_(geometry.serialize()) {}

  /// Gives the offer's number, by default the next, and the event of its end.
  std::pair<uint64_t, Event> add(std::optional<uint64_t> number, Dims pages, int64_t tokens,
                                 Duration lease);
  /// Layers `first` to `end` may be read once `gate` has ended. If that fails, so does the offer.
  void announce(uint64_t number, size_t first, size_t end, const std::optional<Event>& gate);
  /// Unless it has ended.
  void end(uint64_t number, const Status& outcome);
  /// Ends those whose lease has run out, and says when the next one could.
  std::optional<Clock::time_point> expire_leases();
  void end_all(const Status& why);
  /// Ends them all, and takes no more.
  void close(const Status& why);

  /// For one peer.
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
    std::set<int64_t> finished_ranks;
  };

  /// Under the lock. Renews the lease. Throws RevokedError.
  OpenOffer& renew(uint64_t number);
  static void set_events(const OpenOffer& offer, const Status& outcome);

  const size_t layers_;
  const std::string geometry_;
  std::mutex mutex_;
  Status closed_;
  uint64_t last_ = 0;
  std::map<uint64_t, OpenOffer> offers_;
  /// Offers that were asked for before they were made.
  std::map<uint64_t, Event> expected_;
};

}  // namespace towline::kv
