// soak BACKEND FAULTS SEED
//
// Eight processes read and write each other's memory and check every byte, while this one kills,
// freezes, restarts, cuts, cancels and revokes at random. The seed fixes the faults, not the
// timing. It fails on a wrong or late byte, a hang or a crash; or if descriptors, threads or memory
// grow in the two processes that are never killed.

#include <array>
#include <iostream>
#include <map>
#include <optional>
#include <random>
#include <thread>

#include <towline/common/error.hpp>

#include "support/child.hpp"
#include "support/machine.hpp"

namespace towline::test {
namespace {

using namespace std::chrono_literals;

constexpr size_t kNodes = 8;
constexpr size_t kSurvivors = 2;

/// The resources that a process holds when it is at rest.
struct Holdings {
  uint64_t descriptors = 0;
  uint64_t threads = 0;
  uint64_t memory_kib = 0;
};

class Soak {
 public:
  Soak(const std::string& backend, uint64_t seed)
      : random_(seed), pace_(in_guest() || TOWLINE_SANITIZED ? 6 : 1) {
    options_ = {.backend = backend, .token = "soak"};
    options_.connect_timeout = options_.peer_timeout = pace_ * 1s;
    options_.revoke_timeout = options_.rail_timeout = pace_ * 250ms;
    if (backend == "ucx" && in_guest()) options_.nic = "rxe0";
    for (size_t index = 0; index < kNodes; ++index) start(index);
    for (size_t index = 0; index < kNodes; ++index) introduce(index);
  }

  void run(int faults) {
    std::array<Holdings, kSurvivors> early;
    for (int fault = 0; fault < faults; ++fault) {
      if (fault == faults / 4) early = rest();
      inject();
      std::this_thread::sleep_for(pace_ * (random_() % 100) * 1ms);
      recover(Clock::now());
    }
    const std::array<Holdings, kSurvivors> late = rest();
    for (const auto& [name, count] : injected_) std::cout << name << ' ' << count << ", ";
    std::cout << "in " << kNodes << " processes\n";
    for (size_t index = 0; index < kSurvivors; ++index) {
      const auto& [before, after] = std::tie(early.at(index), late.at(index));
      std::cout << "process " << index << ": " << tell(index, "counts") << "; descriptors "
                << before.descriptors << " -> " << after.descriptors << ", threads "
                << before.threads << " -> " << after.threads << ", KiB " << before.memory_kib
                << " -> " << after.memory_kib << '\n';
      // A sanitizer keeps freed memory aside.
      const bool swelled = !TOWLINE_SANITIZED && after.memory_kib > before.memory_kib + 4096;
      if (after.descriptors > before.descriptors || after.threads > before.threads || swelled) {
        throw ResourceError("process ", index, " has grown");
      }
    }
  }

 private:
  struct Node {
    std::unique_ptr<Child> process;
    std::string address;
    /// At this time a killed process restarts, or a frozen one thaws.
    std::optional<Clock::time_point> back_at;
  };

  void start(size_t index) {
    Node& node = nodes_.at(index);
    AgentOptions options = options_;
    // Each process has its own loopback address, so that no outgoing socket takes its port.
    options.listen = node.address.empty() ? text("127.0.0.", 10 + index, ":0") : node.address;
    node.process = std::make_unique<Child>(options, "soak_node");
    node.address = node.process->address();
  }

  void introduce(size_t index) {
    std::string command = text("start ", random_());
    for (const Node& other : nodes_) {
      if (&other != &nodes_.at(index)) command += ' ' + other.address;
    }
    tell(index, command);
  }

  std::string tell(size_t index, const std::string& command) {
    std::string answer;
    attempt([&] { answer = nodes_.at(index).process->ask(command); })
        .within(text("process ", index, ", told to ", command))
        .check();
    return answer;
  }

  void inject() {
    constexpr std::array kFaults{"kill", "freeze", "cut", "cancel", "revoke"};
    const std::string fault = kFaults.at(random_() % kFaults.size());
    const size_t index =
        fault == "kill" ? kSurvivors + random_() % (kNodes - kSurvivors) : random_() % kNodes;
    // Some absences are too short to be noticed, and some outlast every timeout.
    const Duration absence = pace_ * (random_() % 1500) * 1ms;
    const auto rail = static_cast<int>(random_() % 4);
    Node& node = nodes_.at(index);
    if (node.back_at) bring_back(index);
    ++injected_[fault];
    if (fault == "kill" || fault == "freeze") {
      tell(index, "counts");  // The process answers first, so that a kill cannot hide a crash.
      fault == "kill" ? node.process.reset() : node.process->freeze();
      node.back_at = Clock::now() + absence;
    } else if (fault == "cut" && options_.backend == "verbs" && rail < 2) {
      plug_rail(rail, false);
      replug_at_[rail] = Clock::now() + absence;
    } else {
      tell(index, fault);
    }
  }

  void bring_back(size_t index) {
    Node& node = nodes_.at(index);
    node.back_at.reset();
    if (node.process) {
      node.process->thaw();
      return;
    }
    // An agent needs a live port to start.
    for (const auto& [rail, due] : std::exchange(replug_at_, {})) plug_rail(rail, true);
    ++injected_["restart"];
    start(index);
    introduce(index);
  }

  void recover(Clock::time_point now) {
    for (size_t index = 0; index < kNodes; ++index) {
      if (nodes_.at(index).back_at.value_or(Clock::time_point::max()) < now) bring_back(index);
    }
    std::erase_if(replug_at_, [&](const auto& cut) {
      if (cut.second < now) plug_rail(cut.first, true);
      return cut.second < now;
    });
  }

  /// Ends every fault, checks that every pair still works, and measures the processes with no peer
  /// connected.
  std::array<Holdings, kSurvivors> rest() {
    recover(Clock::time_point::max());
    for (size_t index = 0; index < kNodes; ++index) tell(index, "stop");
    for (size_t index = 0; index < kNodes; ++index) tell(index, "visit");
    std::this_thread::sleep_for(2 * options_.peer_timeout);
    std::array<Holdings, kSurvivors> held;
    for (size_t index = 0; index < kSurvivors; ++index) {
      Holdings& each = held.at(index);
      std::istringstream(tell(index, "holdings")) >> each.descriptors >> each.threads >>
          each.memory_kib;
    }
    for (size_t index = 0; index < kNodes; ++index) introduce(index);
    return held;
  }

  std::mt19937_64 random_;
  const int pace_;
  AgentOptions options_;
  std::array<Node, kNodes> nodes_;
  std::map<int, Clock::time_point> replug_at_;
  std::map<std::string, int> injected_;
};

}  // namespace
}  // namespace towline::test

int main(int count, char** words) try {
  if (count != 4) throw std::invalid_argument("usage: soak BACKEND FAULTS SEED");
  towline::test::Soak(words[1], std::stoull(words[3])).run(std::stoi(words[2]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "soak: " << error.what() << '\n';
  return 1;
}
