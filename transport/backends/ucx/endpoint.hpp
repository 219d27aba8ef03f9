#pragma once

#include <deque>
#include <map>

#include <towline/transport/backends/ucx/grant_keys.hpp>
#include <towline/transport/backends/ucx/worker.hpp>

namespace towline::ucx {

/// Feeds one UCP endpoint with slices. It belongs to whichever thread has its worker.
class Endpoint {
 public:
  Endpoint(Worker& worker, const std::string& remote_address, uint64_t max_message, bool express);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  /// The first failure, after which it is good only for closing.
  const Status& failure() const { return failure_; }
  bool busy() const { return !flights_.empty(); }

  /// Reads the first byte that `keys` cover, to learn whether the path works.
  void probe(const GrantKeys& keys);
  /// Lands the slices that have finished. True if any request had.
  bool reap(Backlog& backlog);
  /// Posts the slices that it has room for. True if there were any.
  bool feed(Backlog& backlog, Counters& counters);

  /// Gives up whatever is under way. Only destroying the worker makes sure that memory is quiet.
  void close(std::pmr::vector<Slice>& unfinished);

 private:
  /// A slice, or with no job the probe.
  struct Flight {
    Slice slice;
    size_t requests = 0;
  };

  struct Unpacked {
    std::weak_ptr<const Lease> lease;
    std::vector<Handle<ucp_rkey>> keys;
  };

  Unpacked& unpacked_for(const std::shared_ptr<const Lease>& lease);
  ucp_rkey_h key(Unpacked& unpacked, const GrantKeys& keys, size_t index);
  void post(Flight& flight, Counters& counters);
  void await(Flight& flight, ucs_status_ptr_t started);

  Worker& worker_;
  const uint64_t max_message_;
  const bool express_;
  /// Closed by `close`, or else with its worker.
  ucp_ep_h endpoint_ = nullptr;
  Status failure_;
  /// A key belongs to one endpoint, so each unpacks its own, on first use.
  std::map<GrantId, Unpacked> unpacked_;
  Unpacked probe_key_;
  std::byte probed_{};

  std::pmr::deque<Flight> flights_{reserve()};
  /// Of all the flights, oldest first.
  std::pmr::deque<Request> requests_{reserve()};
  InFlightSlices load_;
};

}  // namespace towline::ucx
