// Measures staged transfers on a modelled bus, beside the slowest of their stages. These are no
// GPU's figures. Usage: staging FOLDER, where it writes a checkpoint of 512 MiB and removes it.

#include <cstdio>
#include <numeric>

#include <towline/common/parallel.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/layout/safetensors.hpp>
#include <towline/transport/agent.hpp>

#include "modelled_bus.hpp"

namespace towline::bench {
namespace {

constexpr uint64_t kBytes = 512 * kMiB;
constexpr size_t kRounds = 9;

std::span<uint64_t> words_of(const TensorSet& tensors) {
  return {reinterpret_cast<uint64_t*>(tensors.memory().spans()[0].data), kBytes / 8};
}

TensorSet numbered(Device* device) {
  Layout layout({{"t", View::contiguous({}, {kBytes})}});
  TensorSet made = TensorSet::allocate(std::move(layout), Location::on(device));
  std::iota(words_of(made).begin(), words_of(made).end(), 1);
  return made;
}

double rate_of(const std::function<void()>& work) {
  const auto began = Clock::now();
  work();
  return kBytes / to_seconds(Clock::now() - began);
}

/// Checks `staged` once with its bytes moved, and then times it in turns with `other_stage`.
void report(const std::string& what, ModelledBus& bus, double bus_rate, const TensorSet& result,
            const std::function<void()>& staged, const std::function<void()>& other_stage) {
  std::ranges::fill(words_of(result), 0);
  bus.moves_bytes = true;
  staged();
  bus.moves_bytes = false;
  uint64_t next = 0;
  if (!std::ranges::all_of(words_of(result), [&](uint64_t word) { return word == ++next; })) {
    throw MismatchError(what, " brought other bytes");
  }
  std::array<std::array<double, kRounds>, 3> samples{};
  auto& [ours, alone, shares] = samples;
  for (size_t round = 0; round < kRounds; ++round) {
    ours.at(round) = rate_of(staged);
    alone.at(round) = rate_of(other_stage);
    shares.at(round) = 100 * ours.at(round) / std::min(bus_rate, alone.at(round));
  }
  for (auto& each : samples) std::ranges::sort(each);
  std::printf("| %s | %.0f | %.1f | %.1f | %.0f%% (%.0f-%.0f) |\n", what.c_str(), bus_rate / 1e9,
              alone[kRounds / 2] / 1e9, ours[kRounds / 2] / 1e9, shares[kRounds / 2],
              shares.front(), shares.back());
  std::fflush(stdout);
}

void measure_link(const std::string& backend, ModelledBus& bus, double rate) {
  const AgentOptions options{.backend = backend, .gpu_path = "staged"};
  const Agent owner(options);
  const std::array there{numbered(nullptr), numbered(&bus)};
  const std::array here{numbered(nullptr), numbered(&bus)};
  const std::array grants{owner.expose("host", there[0], true), owner.expose("gpu", there[1])};
  const Peer peer = Agent(options).connect(owner.address());
  const auto read = [&](const char* grant, const TensorSet& into) {
    return [&, grant] { peer.read(grant, into).wait(); };
  };
  const auto write = [&](const TensorSet& from) {
    return [&] { peer.write("host", from).wait(); };
  };
  const auto link_alone = read("host", here[0]);
  report(backend + ", read from host memory", bus, rate, here[1], read("host", here[1]),
         link_alone);
  report(backend + ", read from a GPU", bus, rate, here[1], read("gpu", here[1]), link_alone);
  report(backend + ", write to host memory", bus, rate, there[0], write(here[1]), write(here[0]));
}

void measure_file(const std::filesystem::path& path, ModelledBus& bus, double rate) {
  const Checkpoint file(path);
  const TensorSet on_bus = numbered(&bus);
  const TensorSet on_host = numbered(nullptr);
  const int threads = threads_to_copy(kBytes);
  const auto read_alone = [&] {
    std::atomic<uint64_t> taken = 0;
    run_in_parallel(threads, [&](const std::atomic<bool>& /*failed*/) {
      for (uint64_t at = taken.fetch_add(4 * kMiB); at < kBytes; at = taken.fetch_add(4 * kMiB)) {
        Plan part;
        part.add({at, at, 4 * kMiB});
        file.read(part, on_host.memory());
      }
    });
  };
  const Plan whole = plan_copy(file.layout(), on_bus.layout());
  report(
      "a cached file", bus, rate, on_bus, [&] { file.read(whole, on_bus.memory()); }, read_alone);
}

void measure(const std::filesystem::path& path) {
  save_safetensors(numbered(nullptr), path);
  std::puts(
      "| To or from a GPU | Bus, GB/s | Link alone | Staged | Of the slower |\n"
      "|---|---|---|---|---|");
  // These are about the rates of PCIe 3.0 x4, 3.0 x16 and 5.0 x16.
  for (const double rate : {3e9, 12e9, 55e9}) {
    auto* const bus = new ModelledBus(rate);  // A device lasts as long as the process.
    for (const char* backend : {"shm", "tcp"}) measure_link(backend, *bus, rate);
    measure_file(path, *bus, rate);
  }
}

}  // namespace
}  // namespace towline::bench

int main(int count, char** words) {
  if (count != 2) return std::fputs("usage: staging FOLDER\n", stderr), 2;
  const auto path = std::filesystem::path(words[1]) / "staging.safetensors";
  const towline::Status status = towline::attempt([&] { towline::bench::measure(path); });
  std::remove(path.c_str());
  if (!status.ok()) std::fprintf(stderr, "staging: %s\n", status.message().c_str());
  return status.ok() ? 0 : 1;
}
