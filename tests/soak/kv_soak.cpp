// Hands requests from a prefill process to a decode process, and aborts, freezes and kills either.
//
//   kv_soak BACKEND FAULTS SEED

#include <iostream>
#include <map>
#include <thread>

#include <towline/common/error.hpp>

#include "support/child.hpp"
#include "support/dice.hpp"
#include "support/machine.hpp"

namespace towline::test {
namespace {

using namespace std::chrono_literals;

class KvSoak : Dice {
 public:
  KvSoak(std::string backend, uint64_t seed)
      : options_{.backend = std::move(backend), .token = "test"} {
    random_.seed(seed);
    options_.peer_timeout = options_.connect_timeout = 60s;
    if (options_.backend == "ucx" && in_guest()) options_.nic = "rxe0";
    for (const bool decodes : {false, true}) restart(decodes);
  }

  void run(int faults) {
    for (int fault = 1; fault <= faults; ++fault) {
      inject();
      // An undisturbed request must get through, beside whatever is left of the last one.
      const uint64_t request = begin(60'000, true);
      for (const bool decodes : {true, false})
        expect_ok(side(decodes).ask(text("await ", request)));
      if (fault % 100 == 0 || fault == faults) audit();
    }
    for (const auto& [fault, count] : injected_) std::cout << count << ' ' << fault << ", ";
    std::cout << failed_pulls_ << " pulls failed; no page was corrupted or leaked\n";
    if (faults >= 50 && failed_pulls_ == 0) throw std::runtime_error("no fault met a pull");
  }

 private:
  Child& side(bool decodes) { return *sides_.at(decodes ? 1 : 0); }

  /// Restarts one process, and collects what it found when it checked its pages after each request.
  void restart(bool decodes) {
    std::unique_ptr<Child>& child = sides_.at(decodes ? 1 : 0);
    if (child) expect_ok(child->ask("verdict"));
    child = nullptr;
    child = std::make_unique<Child>(options_, "kv_soak_node");
    expect_ok(child->ask(decodes ? "start phtd 24" : "start kpthd 16"));
  }

  static void expect_ok(const std::string& answer) {
    if (answer != "ok") throw std::runtime_error(answer);
  }

  uint64_t begin(int lease_ms, bool pulled) {
    const uint64_t request = ++last_request_;
    const int64_t tokens = 1 + below(256);
    const std::string ticket =
        side(false).ask(text("offer ", request, ' ', tokens, ' ', lease_ms, ' ', below(2)));
    if (pulled) {
      const int64_t start = below(2) * below(tokens);
      expect_ok(side(true).ask(text("pull ", request, ' ', start, ' ', tokens, ' ', ticket)));
    }
    return request;
  }

  void inject() {
    const std::array<std::string, 4> kinds{"aborts", "lapses", "unclaimed offers", "kills"};
    const std::string& kind = kinds.at(std::array{0, 0, 0, 1, 1, 1, 2, 3}.at(below(8)));
    const bool decodes = below(2) == 1;
    ++injected_[kind];
    // If a reader dies before it has claimed an offer, the offer lasts until its lease ends.
    const uint64_t request =
        begin(kind == "aborts" || kind == "kills" ? 500 : 10, kind != "unclaimed offers");
    std::this_thread::sleep_for(std::chrono::microseconds(below(3000)));
    if (kind == "aborts") expect_ok(side(decodes).ask(text("cancel ", request)));
    if (kind == "kills") restart(decodes);
    if (kind == "lapses") {
      side(decodes).freeze();
      std::this_thread::sleep_for(20ms);
      side(decodes).thaw();
    }
    if (kind == "unclaimed offers" || (kind == "kills" && decodes)) return;
    if (side(true).ask(text("await ", request)) != "ok") ++failed_pulls_;
  }

  void audit() {
    for (const bool decodes : {false, true}) expect_ok(side(decodes).ask("audit"));
  }

  AgentOptions options_;
  std::array<std::unique_ptr<Child>, 2> sides_;
  uint64_t last_request_ = 0;
  std::map<std::string, int> injected_;
  int failed_pulls_ = 0;
};

}  // namespace
}  // namespace towline::test

int main(int count, char** words) try {
  if (count != 4) throw std::invalid_argument("usage: kv_soak BACKEND FAULTS SEED");
  towline::test::KvSoak(words[1], std::stoull(words[3])).run(std::stoi(words[2]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "kv_soak: " << error.what() << '\n';
  return 1;
}
