#include <algorithm>
#include <deque>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/client/windows.hpp>

namespace towline::pooling {
namespace {

constexpr Duration kPauseWhenBusy = std::chrono::milliseconds(10);

/// A window that has been asked for. Destroying it closes it.
class Window {
 public:
  Window(Peer node, Verb verb, const Record& record, Arc arc, std::span<const uint32_t> slots)
      : node_(std::move(node)) {
    Encoder request = node_request(verb);
    request.put(WindowOrder{id_, record.content, arc});
    for (const uint32_t slot : slots) request.put(slot);
    opened_ = node_.ask(kNodeService, request.take());
  }
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() {
    static_cast<void>(attempt([&] { node_.send(kNodeService, close_request().take()); }));
  }

  const Event& opened() const { return opened_; }

  Transfer read(PlannedTransfer planned) const {
    return node_.read_planned(window_grant(id_), std::move(planned));
  }

  void write(const PlannedTransfer& planned) const {
    node_.write_planned(window_grant(id_), planned).finish();
    Encoder request = close_request();
    for (const Run& run : planned.plan.runs()) request.put(run);
    node_.call(kNodeService, request.take());
  }

 private:
  Encoder close_request() const { return std::move(node_request(Verb::kCloseWindow).put(id_)); }

  const Peer node_;
  const uint64_t id_ = random_value<uint64_t>();
  Event opened_;
};

/// Whether the node has no room for another window just now.
bool is_busy(const Status& why) { return why.code() == Code::kResource && why.from_peer(); }

/// Reads what it can from the shares of one spread.
class WindowReader {
 public:
  WindowReader(PeerCache& roster, const ExtentMap& spread, const Memory& into,
               const ReadOptions& options, std::set<std::string> unreachable)
      : peers_(roster),
        spread_(spread),
        record_(spread.record()),
        into_(into),
        options_(options),
        unreachable_(std::move(unreachable)) {}

  /// Takes what it has read out of `parts`, and sets `why` at each failure.
  void read(std::vector<ExtentPart>& parts, Status& why) {
    // The nodes read their disks for the later ones while the first is moving.
    constexpr size_t kAhead = 4;
    for (std::vector<Batch> batches; !(batches = plan_batches(parts)).empty();) {
      std::deque<std::unique_ptr<Window>> windows;
      for (size_t index = 0; index < batches.size(); ++index, windows.pop_front()) {
        while (windows.size() < kAhead && index + windows.size() < batches.size()) {
          windows.push_back(open(batches[index + windows.size()], why));
        }
        if (windows.front()) take(*windows.front(), batches[index], why);
      }
      std::erase_if(parts, [](const ExtentPart& part) { return part.plan.nbytes() == 0; });
    }
  }

 private:
  /// The parts that one window gives.
  struct Batch {
    uint32_t share;
    /// How many batches of this share come before it.
    size_t turn;
    std::vector<uint32_t> slots = {};
    std::vector<ExtentPart*> parts = {};
  };

  bool is_usable(ExtentMap::Replica replica) const {
    return !unreachable_.contains(record_.shares[replica.share].address) &&
           !failed_.contains(replica.share) && !bad_slots_.contains({replica.share, replica.slot});
  }

  std::vector<Batch> plan_batches(std::vector<ExtentPart>& parts) const {
    std::vector<Batch> batches;
    std::map<uint32_t, size_t> filling;
    for (ExtentPart& part : parts) {
      std::vector<ExtentMap::Replica> usable;
      std::ranges::copy_if(spread_.replicas_of(part.extent), std::back_inserter(usable),
                           [&](ExtentMap::Replica replica) { return is_usable(replica); });
      if (usable.empty()) continue;
      const auto [share, slot] = usable[part.extent % usable.size()];
      const uint64_t most = suspect_.contains(share) ? 1 : slots_per_window(record_);
      const auto [last, first] = filling.try_emplace(share, batches.size());
      if (first || batches[last->second].slots.size() >= most) {
        batches.push_back({share, first ? 0 : batches[last->second].turn + 1});
        last->second = batches.size() - 1;
      }
      batches[last->second].slots.push_back(slot);
      batches[last->second].parts.push_back(&part);
    }
    std::ranges::stable_sort(batches, {}, &Batch::turn);
    return batches;
  }

  std::unique_ptr<Window> open(const Batch& batch, Status& why) {
    const Record::Share& share = record_.shares[batch.share];
    if (failed_.contains(batch.share)) return nullptr;
    std::unique_ptr<Window> window;
    const Status outcome = attempt_unless_interrupted([&] {
      window = std::make_unique<Window>(peers_.connect(share.address), Verb::kReadWindow, record_,
                                        share.arc, batch.slots);
    });
    if (!outcome.ok()) note_failure(batch, outcome, why);
    return window;
  }

  void take(const Window& window, const Batch& batch, Status& why) {
    Status outcome = outcome_of(window.opened());
    Plan plan;
    if (outcome.ok()) {
      for (size_t index = 0; index < batch.parts.size(); ++index) {
        const ExtentPart& part = *batch.parts[index];
        add_in_slot(plan, part.plan, Plan::Side::kSource, record_, part.extent, index);
      }
      const Transfer moving = window.read({into_, plan, false, {}, options_.checksum, true});
      static_cast<void>(attempt_unless_interrupted([&] { moving.finish(); }));
      outcome = moving.outcome();
    }
    if (!outcome.ok()) {
      note_failure(batch, outcome, why);
      return;
    }
    for (ExtentPart* part : batch.parts) part->plan = {};
    if (options_.progress) options_.progress->done += plan.nbytes();
    busy_since_.reset();
  }

  void note_failure(const Batch& batch, const Status& outcome, Status& why) {
    if (is_local_failure(outcome)) outcome.check();
    why = explain_loss(record_, peers_.resolve(record_.shares[batch.share].address), outcome);
    if (is_busy(outcome)) {
      busy_since_ = busy_since_.value_or(Clock::now());
      if (Clock::now() - *busy_since_ > 6 * peers_.agent().options().peer_timeout) outcome.check();
      pause_interruptibly(kPauseWhenBusy);
    } else if (outcome.code() != Code::kChecksum) {
      failed_.insert(batch.share);
    } else if (batch.slots.size() > 1) {
      suspect_.insert(batch.share);
    } else {
      bad_slots_.emplace(batch.share, batch.slots[0]);
    }
  }

  PeerCache& peers_;
  const ExtentMap& spread_;
  const Record& record_;
  const Memory& into_;
  const ReadOptions& options_;
  const std::set<std::string> unreachable_;
  std::set<uint32_t> failed_;
  /// The shares that have a damaged extent. They are read a slot at a time, to find which it is.
  std::set<uint32_t> suspect_;
  std::set<std::pair<uint32_t, uint32_t>> bad_slots_;
  std::optional<Clock::time_point> busy_since_;
};

void write_window(const Peer& node, const Record& record, Arc arc, std::span<const uint32_t> slots,
                  const PlannedTransfer& write) {
  for (const auto deadline = Clock::now() + std::chrono::minutes(1);;) {
    const Window window(node, Verb::kWriteWindow, record, arc, slots);
    if (!is_busy(outcome_of(window.opened())) || Clock::now() > deadline) {
      window.opened().wait();
      window.write(write);
      return;
    }
    pause_interruptibly(kPauseWhenBusy);
  }
}

}  // namespace

void read_through_windows(PeerCache& roster, Relocation relocation, std::vector<ExtentPart> parts,
                          const Memory& into, const ReadOptions& options,
                          const std::set<std::string>& unreachable, Status why) {
  for (std::set<std::string> skipped = unreachable;; skipped.clear()) {
    const size_t before = parts.size();
    WindowReader(roster, relocation.spread(), into, options, skipped).read(parts, why);
    if (parts.empty()) return;
    if (parts.size() < before) relocation.note_progress();
    if (!relocation.search()) why.check();
  }
}

void write_through_windows(const Peer& node, const Record& record, Arc arc,
                           const PlannedTransfer& write) {
  const auto by_slot = write.plan.split(Plan::Side::kDestination, record.extent_size);
  for (auto next = by_slot.begin(); next != by_slot.end();) {
    PlannedTransfer part{write.local, {}, false, write.after, write.checksum};
    std::vector<uint32_t> slots;
    for (; next != by_slot.end() && slots.size() < slots_per_window(record); ++next) {
      add_in_slot(part.plan, next->second, Plan::Side::kDestination, record, next->first,
                  slots.size());
      slots.push_back(next->first);
    }
    write_window(node, record, arc, slots, part);
  }
}

}  // namespace towline::pooling
