#pragma once

#include <algorithm>
#include <random>

#include "simulated/fabric/host_pair.hpp"

namespace towline::bench {

/// A read of 16 KiB pages that are scattered on both sides, so that each takes a work request. The
/// benchmarks of posting run it on a null host, from their main thread.
class ScatteredPages {
 public:
  ScatteredPages(std::string_view host, int64_t pages, int streams)
      : hosts_(test::fabric::host_table(host), with_streams(streams)),
        grant_(hosts_.owner.agent.expose("w", cache(pages))),
        local_(cache(pages)),
        rows_{quarter(pages, 1), quarter(pages, 2)} {}

  /// Plans the read anew, and starts it.
  Transfer read() const { return hosts_.peer.read("w", local_, rows_); }
  Prepared prepare() const {
    return hosts_.peer.prepare_read("w", local_, {rows_.remote_rows, rows_.local_rows});
  }
  uint64_t work_requests() const { return hosts_.initiator.agent.stats().work_requests; }

 private:
  static AgentOptions with_streams(int streams) {
    AgentOptions options = test::fabric::patient_options();
    options.streams = streams;
    return options;
  }

  /// The cache has four times the pages that are read.
  static TensorSet cache(int64_t pages) {
    return TensorSet::allocate(Layout({{"cache", View::contiguous({}, {4 * pages, 16 * kKiB})}}));
  }

  static Dims quarter(int64_t pages, uint64_t seed) {
    Dims rows(4 * pages);
    std::iota(rows.begin(), rows.end(), 0);
    std::ranges::shuffle(rows, std::mt19937_64(seed));
    rows.resize(pages);
    return rows;
  }

  test::fabric::HostPair hosts_;
  Grant grant_;
  TensorSet local_;
  TransferOptions rows_;
};

}  // namespace towline::bench
