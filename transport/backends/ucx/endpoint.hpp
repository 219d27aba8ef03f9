#pragma once

#include <deque>
#include <map>

#include <towline/transport/backends/ucx/wire.hpp>
#include <towline/transport/backends/ucx/worker.hpp>

namespace towline::ucx {

/// Feeds one UCP endpoint with slices. It belongs to whichever thread has its worker.
class UcxEndpoint {
 public:
  UcxEndpoint(UcxWorker& worker, const std::string& remote_address, uint64_t max_message,
              bool urgent_only);
  UcxEndpoint(const UcxEndpoint&) = delete;
  UcxEndpoint& operator=(const UcxEndpoint&) = delete;

  /// The first failure, after which it is good only for closing.
  const Status& failure() const { return failure_; }
  bool busy() const { return !slices_.empty(); }

  /// Reads the first byte that `keys` cover, to learn whether the path works.
  void probe(const UcxGrantKeys& keys);
  /// Lands the slices that have finished. True if any request had.
  bool reap(Backlog& backlog);
  /// Posts the slices that it has room for. True if there were any.
  bool post_slices(Backlog& backlog, Counters& counters);

  /// Gives up whatever is under way. Only destroying the worker makes sure that memory is quiet.
  void close(std::pmr::vector<Slice>& unfinished);

 private:
  /// A slice, or with no job the probe.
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
  /// Closed by `close`, or else with its worker.
  ucp_ep_h endpoint_ = nullptr;
  Status failure_;
  /// A key belongs to one endpoint, so each unpacks its own, on first use.
  std::map<GrantId, UnpackedKeys> unpacked_;
  UnpackedKeys probe_key_;
  std::byte probed_{};

  std::pmr::deque<PostedSlice> slices_{reserve()};
  /// Of all the flights, oldest first.
  std::pmr::deque<UcxRequest> requests_{reserve()};
  InFlightSlices in_flight_;
};

}  // namespace towline::ucx
