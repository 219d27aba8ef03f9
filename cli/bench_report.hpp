#pragma once

#include <towline/transport/peer.hpp>

#include "json.hpp"

// `towline bench` prints the result of each trial with these functions, on the main thread.

namespace towline::cli {

struct BenchResult {
  std::string name;
  uint64_t bytes;
  /// The samples are times in seconds, sorted from the shortest.
  std::vector<double> samples = {};
  /// The peer's rails, each with the bytes that it moved during the samples.
  std::vector<RailStatus> rails = {};

  double median() const { return samples[samples.size() / 2]; }
};

void print_result(const BenchResult& result);
/// Prints each rail's rate, and their total beside the line rate of the ports that were used.
void print_rails(const BenchResult& result);
Json result_as_json(const BenchResult& result);

}  // namespace towline::cli
