// fabric_rates [threads | hosts [SLOWDOWN]]
//
// Times `verbs` on the modelled fabric. It compares two posting threads with one on a null host,
// and then prints the share of the modelled rate that reads reach on each host: by the model's own
// clock, and by the real one with every rate divided by SLOWDOWN. No figure here is a NIC's.

#include <ctime>
#include <deque>
#include <iomanip>
#include <iostream>

#include <towline/common/parse.hpp>

#include "scattered_pages.hpp"

namespace {

using namespace towline;
using namespace towline::test::fabric;

constexpr int kSamples = 7;
constexpr int kDefaultSlowdown = 100;

/// Returns the median and the range, as in "1.9 (1.8-2.0)".
std::string summarise(std::vector<double> samples, int decimals) {
  std::ranges::sort(samples);
  return text(std::fixed, std::setprecision(decimals), samples[samples.size() / 2], " (",
              samples.front(), '-', samples.back(), ')');
}

/// Samples of how fast an agent with that many posting threads posts to two null ports.
class PostingTrial {
 public:
  explicit PostingTrial(int threads) : threads_(threads), pages_("null_pair", 65'536, threads) {}

  /// Takes a sample, and returns millions of work requests a second.
  double sample() {
    constexpr size_t kInFlight = 4;
    const uint64_t before = pages_.work_requests();
    const std::clock_t used = std::clock();
    const Clock::time_point start = Clock::now();
    std::deque<Transfer> reads;
    while (Clock::now() - start < std::chrono::milliseconds(500)) {
      while (reads.size() < kInFlight) reads.push_back(prepared_.run());
      reads.front().wait();
      reads.pop_front();
    }
    for (const Transfer& read : reads) read.wait();
    const double seconds = to_seconds(Clock::now() - start);
    cores_.push_back(static_cast<double>(std::clock() - used) / CLOCKS_PER_SEC / seconds);
    return rates_.emplace_back(static_cast<double>(pages_.work_requests() - before) / seconds /
                               1e6);
  }

  void print() const {
    std::cout << "Millions of work requests a second on two null ports, with streams=" << threads_
              << ": " << summarise(rates_, 1) << ", on " << summarise(cores_, 2) << " cores\n";
  }

 private:
  int threads_;
  bench::ScatteredPages pages_;
  Prepared prepared_ = pages_.prepare();
  std::vector<double> rates_;
  std::vector<double> cores_;
};

void compare_threads() {
  PostingTrial one(1);
  PostingTrial two(2);
  std::vector<double> ratios(kSamples);
  for (double& ratio : ratios) {
    const double alone = one.sample();
    ratio = two.sample() / alone;
  }
  one.print();
  two.print();
  std::cout << "Two threads against one (target: at least 1.8): " << summarise(ratios, 2) << '\n';
}

void print_shares(const char* name, double slowdown) {
  const HostPair hosts(host_table(name));
  for (const bool on_gpus : {true, false}) {
    const Places places = on_gpus ? hosts.owner.all_gpus() : Places{kHostMemory};
    const double modelled = on_gpus ? hosts.owner.gpu_rate() : hosts.owner.host_memory_rate();
    const auto percent = [&] {
      const Traffic traffic = on_gpus ? hosts.transfer(places, places, 512 * kMiB)
                                      : hosts.transfer(places, places, 64 * kMiB, false, 32);
      return 100 * traffic.rate() / modelled;
    };
    set_slowdown(0);
    const double unhurried = percent();
    set_slowdown(slowdown);
    std::vector<double> paced(kSamples);
    std::ranges::generate(paced, percent);
    std::cout << text("| `", name, "` | ", on_gpus ? "Every GPU" : "Host memory", " | ",
                      modelled / 1e9, " | ", std::fixed, std::setprecision(1), unhurried, " | ",
                      summarise(paced, 1), " |\n")
              << std::flush;
  }
}

}  // namespace

int main(int count, char** words) try {
  const std::string_view part = count > 1 ? words[1] : "";
  const int slowdown = count > 2 ? to_number<int>(words[2]).value_or(0) : kDefaultSlowdown;
  if ((count > 1 && part != "threads" && part != "hosts") || count > 3 || slowdown < 1) {
    throw InvalidArgumentError("usage: fabric_rates [threads | hosts [SLOWDOWN]]");
  }
  if (part != "hosts") compare_threads();
  if (part == "threads") return 0;
  set_moves_bytes(false);
  std::cout << "| Modelled host | Read between | Modelled GB/s | % by the model's clock "
            << "| % paced at 1/" << slowdown << " |\n|---|---|---|---|---|\n";
  for (const char* name : kEightGpuHosts) print_shares(name, slowdown);
  print_shares("small", slowdown);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fabric_rates: " << error.what() << '\n';
  return 1;
}
