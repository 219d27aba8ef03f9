#include <algorithm>

#include <towline/common/random.hpp>
#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/base/read_ahead.hpp>
#include <towline/engine/pool/client/bounce_transfer.hpp>

namespace towline::pooling {
namespace {

constexpr Duration kPauseWhenBusy = std::chrono::milliseconds(10);

/// Asks a node to open a bounce buffer, and closes the buffer when it is destroyed.
class RemoteBounceBuffer {
 public:
  RemoteBounceBuffer(Peer node, bool writable, const VersionRecord& record, Arc arc,
                     std::vector<uint32_t> slots)
      : node_(std::move(node)) {
    const BounceBufferSpec spec{id_, record.content, arc, std::move(slots)};
    opened_ = writable ? kNodeApi.ask(node_, OpenWriteBufferRequest{spec}).answered()
                       : kNodeApi.ask(node_, OpenReadBufferRequest{spec}).answered();
  }
  RemoteBounceBuffer(const RemoteBounceBuffer&) = delete;
  RemoteBounceBuffer& operator=(const RemoteBounceBuffer&) = delete;
  ~RemoteBounceBuffer() {
    static_cast<void>(attempt([&] { kNodeApi.send(node_, CloseBufferRequest{id_}); }));
  }

  const Event& opened() const { return opened_; }

  Transfer read(PlannedTransfer planned) const {
    return node_.read_planned(bounce_grant(id_), std::move(planned));
  }

  void write(const PlannedTransfer& planned) const {
    node_.write_planned(bounce_grant(id_), planned).finish();
    kNodeApi.call(node_, CloseBufferRequest{id_, planned.plan.runs()});
  }

 private:
  const Peer node_;
  const uint64_t id_ = random_value<uint64_t>();
  Event opened_;
};

/// Returns true if the node has no room for another bounce buffer just now.
bool is_busy(const Status& why) { return why.code() == Code::kResource && why.from_peer(); }

/// Reads what it can from the shares of one extent map.
class BounceReader {
 public:
  BounceReader(PeerCache& peers, const ExtentMap& extent_map, const Memory& into,
               const ReadOptions& options, std::set<std::string> unreachable)
      : peers_(peers),
        extent_map_(extent_map),
        record_(extent_map.record()),
        into_(into),
        options_(options),
        unreachable_(std::move(unreachable)) {}

  /// Reads `parts`, and removes those that have arrived. Each failure is stored in `why`.
  void read(std::vector<ExtentPart>& parts, Status& why) {
    // Buffers are opened ahead, so that the nodes read their disks while the first one is moving.
    constexpr size_t kAhead = 4;
    for (std::vector<BufferBatch> batches; !(batches = plan_batches(parts)).empty();) {
      ReadAhead<std::unique_ptr<RemoteBounceBuffer>>(batches.size())
          .run(
              kAhead, [&](size_t index) { return open(batches[index], why); },
              [&](const auto& buffer, size_t index) {
                if (buffer) take(*buffer, batches[index], why);
              });
      std::erase_if(parts, [](const ExtentPart& part) { return part.plan.nbytes() == 0; });
    }
  }

 private:
  /// A batch is the parts that come through one bounce buffer.
  struct BufferBatch {
    uint32_t share;
    /// This many batches of the same share come before this one.
    size_t turn;
    std::vector<uint32_t> slots = {};
    std::vector<ExtentPart*> parts = {};
  };

  bool is_usable(ExtentMap::Replica replica) const {
    return !unreachable_.contains(record_.shares[replica.share].address) &&
           !failed_.contains(replica.share) && !bad_slots_.contains({replica.share, replica.slot});
  }

  std::vector<BufferBatch> plan_batches(std::vector<ExtentPart>& parts) const {
    std::vector<BufferBatch> batches;
    std::map<uint32_t, size_t> filling;
    for (ExtentPart& part : parts) {
      std::vector<ExtentMap::Replica> usable;
      std::ranges::copy_if(extent_map_.replicas_of(part.extent), std::back_inserter(usable),
                           [&](ExtentMap::Replica replica) { return is_usable(replica); });
      if (usable.empty()) continue;
      const auto [share, slot] = usable[part.extent % usable.size()];
      const uint64_t most = suspect_.contains(share) ? 1 : slots_per_buffer(record_);
      const auto [last, first] = filling.try_emplace(share, batches.size());
      if (first || batches[last->second].slots.size() >= most) {
        batches.push_back({share, first ? 0 : batches[last->second].turn + 1});
        last->second = batches.size() - 1;
      }
      batches[last->second].slots.push_back(slot);
      batches[last->second].parts.push_back(&part);
    }
    std::ranges::stable_sort(batches, {}, &BufferBatch::turn);
    return batches;
  }

  std::unique_ptr<RemoteBounceBuffer> open(const BufferBatch& batch, Status& why) {
    const VersionRecord::Share& share = record_.shares[batch.share];
    if (failed_.contains(batch.share)) return nullptr;
    std::unique_ptr<RemoteBounceBuffer> buffer;
    const Status outcome = attempt_unless_interrupted([&] {
      buffer = std::make_unique<RemoteBounceBuffer>(
          peers_.connect(share.address), /*writable=*/false, record_, share.arc, batch.slots);
    });
    if (!outcome.ok()) note_failure(batch, outcome, why);
    return buffer;
  }

  void take(const RemoteBounceBuffer& buffer, const BufferBatch& batch, Status& why) {
    Status outcome = outcome_of(buffer.opened());
    Plan plan;
    if (outcome.ok()) {
      for (size_t index = 0; index < batch.parts.size(); ++index) {
        const ExtentPart& part = *batch.parts[index];
        add_in_slot(plan, part.plan, Plan::Side::kSource, record_, part.extent, index);
      }
      const Transfer moving = buffer.read({into_, plan, false, {}, options_.checksum, true});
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

  void note_failure(const BufferBatch& batch, const Status& outcome, Status& why) {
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
  const ExtentMap& extent_map_;
  const VersionRecord& record_;
  const Memory& into_;
  const ReadOptions& options_;
  const std::set<std::string> unreachable_;
  std::set<uint32_t> failed_;
  /// These shares have a damaged extent. They are read a slot at a time, to find which it is.
  std::set<uint32_t> suspect_;
  std::set<std::pair<uint32_t, uint32_t>> bad_slots_;
  std::optional<Clock::time_point> busy_since_;
};

void write_one_buffer(const Peer& node, const VersionRecord& record, Arc arc,
                      const std::vector<uint32_t>& slots, const PlannedTransfer& write) {
  for (const auto deadline = Clock::now() + std::chrono::minutes(1);;) {
    const RemoteBounceBuffer buffer(node, /*writable=*/true, record, arc, slots);
    if (!is_busy(outcome_of(buffer.opened())) || Clock::now() > deadline) {
      buffer.opened().wait();
      buffer.write(write);
      return;
    }
    pause_interruptibly(kPauseWhenBusy);
  }
}

}  // namespace

void read_through_bounce_buffers(PeerCache& peers, ShareLocator locator,
                                 std::vector<ExtentPart> parts, const Memory& into,
                                 const ReadOptions& options,
                                 const std::set<std::string>& unreachable, Status why) {
  for (std::set<std::string> skipped = unreachable;; skipped.clear()) {
    const size_t before = parts.size();
    BounceReader(peers, locator.extent_map(), into, options, skipped).read(parts, why);
    if (parts.empty()) return;
    if (parts.size() < before) locator.note_progress();
    if (!locator.search()) why.check();
  }
}

void write_through_bounce_buffers(const Peer& node, const VersionRecord& record, Arc arc,
                                  const PlannedTransfer& write) {
  const auto by_slot = write.plan.split(Plan::Side::kDestination, record.extent_size);
  for (auto next = by_slot.begin(); next != by_slot.end();) {
    PlannedTransfer part{write.local, {}, false, write.after, write.checksum};
    std::vector<uint32_t> slots;
    for (; next != by_slot.end() && slots.size() < slots_per_buffer(record); ++next) {
      add_in_slot(part.plan, next->second, Plan::Side::kDestination, record, next->first,
                  slots.size());
      slots.push_back(next->first);
    }
    write_one_buffer(node, record, arc, slots, part);
  }
}

}  // namespace towline::pooling
