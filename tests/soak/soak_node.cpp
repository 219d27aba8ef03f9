// This is one process of the soak. It aborts as soon as it sees a promise broken.
//
//   start SEED ADDRESS...   reads from and writes to those peers, at random, on four threads
//   stop                    ends that, and disconnects
//   visit                   one read and one write with each peer, which must work
//   cut                     shuts one of its sockets down
//   cancel                  cancels the transfers under way
//   revoke                  revokes its readable grant, spoils that memory, and exposes another
//   counts, holdings

#include <malloc.h>
#include <sys/socket.h>

#include <deque>
#include <iostream>
#include <iterator>
#include <map>
#include <random>
#include <thread>

#include <towline/common/codec.hpp>
#include <towline/transport/agent.hpp>

#include "support/child.hpp"
#include "support/machine.hpp"
#include "support/patterns.hpp"

namespace towline::test {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kSpoiled = UINT64_MAX;

void require(bool holds, std::string_view claim) {
  if (holds) return;
  std::cerr << text("soak_node: it does not hold that ", claim, '\n');
  std::abort();
}

/// Returns an urgent size, or a bulk size of several slices.
std::vector<int64_t> sizes(bool large) {
  if (!large) return {300};
  return {300, in_guest() || TOWLINE_SANITIZED ? int64_t{kMiB} + 1 : 5 * int64_t{kMiB}, 70'000};
}

/// Holds memory that its transfer or grant has given up. The memory is overwritten, and must not
/// change again.
class Quarantine {
 public:
  void add(const TensorSet& tensors) {
    fill(tensors, kSpoiled);
    const std::scoped_lock lock(mutex_);
    held_.push_back(tensors);
    release(8);
  }

  void empty() {
    const std::scoped_lock lock(mutex_);
    release(0);
  }

 private:
  void release(size_t kept) {
    for (; held_.size() > kept; held_.pop_front())
      require(holds(held_.front(), kSpoiled), "no byte lands late");
  }

  std::mutex mutex_;
  std::deque<TensorSet> held_;
};

/// A grant for one write. "Open" names it; "check" gives the seed that was written, or 0 if the
/// write failed.
class Slot final : public Service {
 public:
  Slot(const Agent& agent, Quarantine& quarantine) : agent_(agent), quarantine_(quarantine) {}
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot() override { close(0); }

  std::string answer(std::string_view request) override {
    static std::atomic<uint64_t> opened = 0;
    Decoder in(request);
    const bool opens = in.get<std::string_view>() == "open";
    const auto argument = in.get<uint64_t>();
    close(opens ? 0 : argument);
    if (!opens) return {};
    tensors_ = packed(sizes(argument != 0));
    return grant_.emplace(agent_.expose(text("slot ", ++opened), tensors_, true)).name();
  }

 private:
  void close(uint64_t seed) {
    if (!grant_) return;
    require(seed == 0 || holds(tensors_, seed), "a write that was done has landed");
    grant_.reset();
    if (seed == 0) quarantine_.add(tensors_);
    tensors_ = {};
  }

  const Agent& agent_;
  Quarantine& quarantine_;
  TensorSet tensors_;
  std::optional<Grant> grant_;
};

class Node {
 public:
  explicit Node(AgentOptions options)
      : patience_(60 * options.peer_timeout), agent_(std::move(options)) {
    agent_.serve("slot", [this] { return std::make_unique<Slot>(agent_, quarantine_); });
    revoke();
  }
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() {
    threads_.clear();
    agent_.close();
  }

  const std::string& address() const { return agent_.address(); }

  std::string obey(std::istream& line) {
    std::string verb;
    line >> verb;
    if (verb == "start") start(line);
    if (verb == "stop") threads_.clear();
    if (verb == "visit") visit();
    if (verb == "cut") cut();
    if (verb == "cancel") cancel();
    if (verb == "revoke") revoke();
    if (verb == "holdings") {
      revoke(Sharing::kPrivate);  // A shared grant would count as one descriptor more.
      quarantine_.empty();
      ::malloc_trim(0);
      return text(open_descriptors().size(), ' ', process_status("Threads"), ' ',
                  process_status("RssAnon") + process_status("RssShmem"));
    }
    return text(agent_.stats().transfers_done, " transfers done and checked, ",
                agent_.stats().transfers_failed, " failed");
  }

 private:
  void start(std::istream& line) {
    uint64_t seed = 0;
    line >> seed;
    random_.seed(seed);
    addresses_ = {std::istream_iterator<std::string>(line), {}};
    for (size_t lane = 0; lane < under_way_.size(); ++lane) {
      threads_.emplace_back(
          [this, lane, own = random_()](const std::stop_token& stop) { work(stop, lane, own); });
    }
  }

  void work(const std::stop_token& stop, size_t lane, uint64_t seed) {
    std::mt19937_64 random(seed);
    std::map<std::string, Peer> peers;
    while (!stop.stop_requested()) {
      const std::string& address = addresses_[random() % addresses_.size()];
      std::erase_if(peers, [](const auto& each) { return !each.second.connected(); });
      const Status outcome = attempt([&] {
        if (!peers.contains(address)) peers.emplace(address, agent_.connect(address));
        for (int round = 0; round < 4; ++round) transfer(peers.at(address), lane, random(), true);
      });
      require(outcome.code() != Code::kChecksum && outcome.code() != Code::kInternal &&
                  outcome.code() != Code::kFormat && outcome.code() != Code::kMismatch,
              "an error is one that the faults explain: " + outcome.message());
      if (!outcome.ok()) std::this_thread::sleep_for(5ms);
    }
  }

  /// Runs one transfer, whose kind the bits of `choice` select.
  void transfer(const Peer& peer, size_t lane, uint64_t choice, bool may_hurry) {
    const bool writes = (choice & 1U) != 0;
    const bool large = (choice & 2U) != 0;
    const uint64_t seed = writes ? choice >> 8U | 1U : kReadable;
    const TensorSet local =
        ((choice & 4U) != 0 ? packed : scattered)(sizes(large), writes ? seed : 0);
    TransferOptions options{.checksum = (choice & 24U) == 0};
    if (may_hurry && (choice & 224U) == 0) options.timeout = 2ms;
    const auto tell = [&](std::string_view verb, uint64_t argument) {
      return peer.call("slot", encode(verb, argument));
    };
    const Transfer started = writes ? peer.write(tell("open", large ? 1 : 0), local, options)
                                    : peer.read("readable", local, options);
    const Status outcome = await(started, lane);
    if (!outcome.ok()) quarantine_.add(local);
    if (writes) tell("check", outcome.ok() ? seed : 0);
    outcome.check();
    require(holds(local, seed), "a read that was done holds the grant's bytes");
  }

  Status await(const Transfer& started, size_t lane) {
    std::unique_lock lock(mutex_);
    under_way_.at(lane) = started;
    lock.unlock();
    static_cast<void>(attempt([&] { started.wait(patience_); }));
    require(started.done(), "every transfer ends");
    lock.lock();
    under_way_.at(lane).reset();
    return started.outcome();
  }

  void visit() {
    for (const std::string& address : addresses_) {
      // A rail may still be coming up, and the machine may be too busy for one short timeout.
      Status outcome;
      for (int tries = 0; tries == 0 || (tries < 3 && !outcome.ok()); ++tries) {
        outcome = attempt([&] {
          const Peer peer = agent_.connect(address);
          for (const uint64_t choice : {0x102, 0x103}) transfer(peer, 0, choice, false);
        });
      }
      require(outcome.ok(), "a survivor works on: " + outcome.message());
    }
  }

  void cut() {
    std::vector<int> sockets = open_descriptors();
    std::erase_if(sockets, [](int number) {
      sockaddr_storage far{};
      socklen_t size = sizeof far;
      return number <= STDERR_FILENO ||
             ::getpeername(number, reinterpret_cast<sockaddr*>(&far), &size) != 0 ||
             far.ss_family == AF_NETLINK;
    });
    if (!sockets.empty()) ::shutdown(sockets[random_() % sockets.size()], SHUT_RDWR);
  }

  void cancel() {
    std::unique_lock lock(mutex_);
    const auto transfers = under_way_;
    lock.unlock();
    for (const auto& transfer : transfers) {
      if (transfer) transfer->cancel();
    }
  }

  void revoke(std::optional<Sharing> sharing = {}) {
    readable_grant_.reset();
    quarantine_.add(readable_);
    readable_ = packed(sizes(true), kReadable)
                    .packed(sharing.value_or(static_cast<Sharing>(random_() % 2)));
    readable_grant_ = agent_.expose("readable", readable_);
  }

  static constexpr uint64_t kReadable = 2;

  const Duration patience_;
  Quarantine quarantine_;
  Agent agent_;
  std::mt19937_64 random_;
  std::vector<std::string> addresses_;
  TensorSet readable_;
  std::optional<Grant> readable_grant_;
  std::mutex mutex_;
  std::array<std::optional<Transfer>, 4> under_way_;
  std::vector<std::jthread> threads_;
};

}  // namespace
}  // namespace towline::test

int main(int count, char** words) try {
  using namespace towline::test;
  ::mallopt(M_MMAP_THRESHOLD, 128 * 1024);  // This makes freed tensors leave the process.
  Node node(child_options({words, static_cast<size_t>(count)}));
  answer_parent(node.address(), [&](std::istream& line) { return node.obey(line); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "soak_node: " << error.what() << '\n';
  return 1;
}
