#include "bench_report.hpp"

#include <algorithm>
#include <iomanip>
#include <map>
#include <numeric>

namespace towline::cli {
namespace {

/// Returns the mean rate of `bytes` over all of the samples, in bytes per second.
double mean_rate(const BenchResult& result, uint64_t bytes) {
  return static_cast<double>(bytes) / std::reduce(result.samples.begin(), result.samples.end());
}

uint64_t line_rate(const RailStatus& rail) { return std::min(rail.local_rate, rail.remote_rate); }

/// Returns the most that the rails which carried bytes could move. Several may share a port.
uint64_t total_line_rate(const BenchResult& result) {
  std::map<std::string, uint64_t> local;
  std::map<std::string, uint64_t> remote;
  for (const RailStatus& rail : result.rails) {
    if (rail.bytes == 0) continue;
    local[rail.local_port] = std::min(rail.local_rate, local[rail.local_port] + line_rate(rail));
    remote[rail.remote_port] =
        std::min(rail.remote_rate, remote[rail.remote_port] + line_rate(rail));
  }
  const auto total = [](const std::map<std::string, uint64_t>& ports) {
    uint64_t sum = 0;
    for (const auto& [name, rate] : ports) sum += rate;
    return sum;
  };
  return std::min(total(local), total(remote));
}

void print_rate(const std::string& label, size_t width, double rate, uint64_t line) {
  std::cout << "  " << std::left << std::setw(static_cast<int>(width)) << label << std::right
            << std::fixed << std::setprecision(3) << std::setw(10) << rate / 1e9 << " GB/s";
  if (line == 0) return;
  std::cout << std::setprecision(1) << std::setw(7) << 100 * rate / static_cast<double>(line)
            << "% of " << format_line_rate(line);
}

}  // namespace

void print_result(const BenchResult& result) {
  std::cout << std::left << std::setw(6) << result.name << std::right << std::setw(10)
            << format_bytes(result.bytes) << std::fixed << std::setprecision(3) << std::setw(10)
            << static_cast<double>(result.bytes) / result.median() / 1e9 << " GB/s" << std::setw(11)
            << 1e3 * result.median() << " ms (" << 1e3 * result.samples.front() << " to "
            << 1e3 * result.samples.back() << ", " << result.samples.size() << " samples)\n"
            << std::flush;
}

void print_rails(const BenchResult& result) {
  const auto label = [](const RailStatus& rail) {
    return text(rail.local_port, " to ", rail.remote_port);
  };
  size_t width = 0;
  for (const RailStatus& rail : result.rails) width = std::max(width, label(rail).size());
  uint64_t total = 0;
  for (const RailStatus& rail : result.rails) {
    total += rail.bytes;
    print_rate(label(rail), width, mean_rate(result, rail.bytes), line_rate(rail));
    if (!rail.problem.empty()) {
      std::cout << " (down: " << printable(rail.problem) << ')';
    } else if (rail.bytes == 0) {
      std::cout << " (idle: other rails are nearer to this memory, or took it all first)";
    }
    std::cout << '\n';
  }
  if (total == 0) return;
  print_rate("rails in use", width, mean_rate(result, total), total_line_rate(result));
  std::cout << '\n' << std::flush;
}

Json result_as_json(const BenchResult& result) {
  Json rails = Json::array();
  for (const RailStatus& rail : result.rails) {
    rails.push_back({{"local_port", rail.local_port},
                     {"remote_port", rail.remote_port},
                     {"rate", mean_rate(result, rail.bytes)},
                     {"line_rate", line_rate(rail)},
                     {"problem", rail.problem}});
  }
  return {{"bytes", result.bytes},
          {"seconds", result.median()},
          {"least", result.samples.front()},
          {"most", result.samples.back()},
          {"samples", result.samples.size()},
          {"line_rate", total_line_rate(result)},
          {"rails", rails}};
}

}  // namespace towline::cli
