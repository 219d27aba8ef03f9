#pragma once

#include <deque>
#include <map>

#include <towline/transport/backends/ucx/wire.hpp>
#include <towline/transport/backends/ucx/worker.hpp>

namespace towline::ucx {

/// Posts slices on one UCP endpoint, and lands them when they complete. `UcxLink` has two, and
/// calls them on whichever thread has their worker.
class UcxEndpoint {
 public:
  UcxEndpoint(UcxWorker& worker, const std::string& remote_address, uint64_t max_message,
              bool urgent_only);
  UcxEndpoint(const UcxEndpoint&) = delete;
  UcxEndpoint& operator=(const UcxEndpoint&) = delete;

  /// Returns the first failure. After a failure, the endpoint can only be closed.
  const Status& failure() const { return failure_; }
  bool busy() const { return !slices_.empty(); }

  /// Reads the first byte that `keys` cover, to learn whether the path works.
  void probe(const UcxGrantKeys& keys);
  /// Lands the slices that have finished. Returns true if any request or slice had finished.
  bool reap(Backlog& backlog);
  /// Posts the slices that it has room for. Returns true if there were any.
  bool post_slices(Backlog& backlog, Counters& counters);

  /// Gives up whatever is under way, and adds those slices to `unfinished`. UCX may still touch
  /// their memory until the worker is destroyed.
  void close(std::pmr::vector<Slice>& unfinished);

 private:
  /// A slice, and the number of its requests that are pending. The probe is a slice with no job.
  struct PostedSlice {
    Slice slice;
    size_t requests = 0;
  };

  struct UnpackedKeys {
    std::weak_ptr<const Lease> lease;
    std::vector<UcxHandle<ucp_rkey>> keys;
  };

  UnpackedKeys& unpacked_for(const std::shared_ptr<const Lease>& lease);
  ucp_rkey_h key(UnpackedKeys& unpacked, const UcxGrantKeys& keys, size_t index);
  void post(PostedSlice& posted, Counters& counters);
  void track_request(PostedSlice& posted, ucs_status_ptr_t started);

  UcxWorker& worker_;
  const uint64_t max_message_;
  const bool urgent_only_;
  /// The endpoint is closed by `close`, or else with its worker.
  ucp_ep_h endpoint_ = nullptr;
  Status failure_;
  /// A key belongs to one endpoint, so each unpacks its own, on first use.
  std::map<GrantId, UnpackedKeys> unpacked_;
  UnpackedKeys probe_key_;
  std::byte probed_{};

  std::pmr::deque<PostedSlice> slices_{reserve()};
  /// The pending requests of all the slices, oldest first.
  std::pmr::deque<UcxRequest> requests_{reserve()};
  InFlightSlices in_flight_;
};

}  // namespace towline::ucx
