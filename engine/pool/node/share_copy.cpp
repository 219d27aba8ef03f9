#include <towline/common/steps.hpp>
#include <towline/engine/pool/node/share_copy.hpp>

namespace towline::pooling {
namespace {

/// Fills one new share, and adds it to the node's table.
class ShareCopy {
 public:
  ShareCopy(NodeContext& node, const VersionRecord& sources, const CopySpec& spec)
      : node_(node),
        spec_(spec),
        record_(sources),
        sources_(std::make_shared<LiveExtentMap>(sources)),
        extents_(extents_on(sources, sources.checked(spec.arc))),
        size_(share_size(sources, spec.arc)),
        left_(size_) {
    node_.repairing += left_;
  }
  ShareCopy(const ShareCopy&) = delete;
  ShareCopy& operator=(const ShareCopy&) = delete;
  ~ShareCopy() { node_.repairing -= left_; }

  Quota& quota() const { return record_.info.durable ? node_.data_folder().quota() : node_.memory; }
  uint64_t size() const { return size_; }

  void run(Quota::ChargePtr charge) {
    const auto version = HeldVersion::of(record_, fetch_layout(node_.peers, record_));
    HeldCopy copy{.role = spec_.displaces != 0 ? ShareRole::kReplica : ShareRole::kSpare,
                  .copy_spec = spec_};
    std::unique_ptr<ResidentMemory> resident;
    if (record_.info.durable) {
      copy.file = node_.data_folder().create_share(version.header(spec_.arc), std::move(charge));
      const Memory buffer(
          Allocation::create(std::min(size_, std::max(kStepBytes, record_.extent_size))));
      in_batches([&](uint64_t first, uint64_t count) {
        const uint64_t bytes = fetch(first, count, buffer, 0);
        if (bytes > 0) copy.file->write(first, {buffer.spans()[0].data, bytes});
      });
      copy.file->commit();
    } else {
      resident = ResidentMemory::allocate(size_, std::move(charge));
      in_batches(
          [&](uint64_t first, uint64_t count) { fetch(first, count, resident->memory, first); });
      resident->expose(node_.agent, record_.grant(spec_.arc));
    }
    node_.shares.add(version, spec_.arc, std::move(copy), std::move(resident));
  }

 private:
  void in_batches(const std::function<void(uint64_t first, uint64_t count)>& move) {
    // A throttled copy works for three tenths of the time. Any pin throttles it, because RDMA reads
    // bypass the CPU, so a node cannot tell whether it is being read.
    constexpr double kRestPerWork = 7.0 / 3;
    for (uint64_t first = 0; first < extents_.size();) {
      node_.check_open();
      const bool throttled = spec_.urgent == 0 && node_.directory.has_pins();
      const uint64_t most =
          std::max<uint64_t>(1, (throttled ? kStepBytes / 8 : kStepBytes) / record_.extent_size);
      const uint64_t count = std::min(most, extents_.size() - first);
      const auto start = Clock::now();
      move(first, count);
      first += count;
      const auto now = Clock::now();
      const auto rested = now + std::chrono::duration_cast<Duration>((now - start) * kRestPerWork);
      if (throttled && first < extents_.size()) pause_until(rested);
      heed_interrupts_now();
    }
  }

  /// Reads `count` slots, starting at `first`, to slot `target` of `into`. Returns their size.
  uint64_t fetch(uint64_t first, uint64_t count, const Memory& into, uint64_t target) {
    Plan plan;
    for (uint64_t index = 0; index < count; ++index) {
      const Region extent = extent_region(record_, extents_[first + index]);
      plan.add({extent.start, (target + index) * record_.extent_size, extent.size});
    }
    node_.fetcher.fetch(sources_, plan, into, {.checksum = true, .once = true}).finish();
    left_ -= plan.nbytes();
    node_.repairing -= plan.nbytes();
    node_.copied += plan.nbytes();
    return plan.nbytes();
  }

  NodeContext& node_;
  const CopySpec& spec_;
  const VersionRecord& record_;
  const std::shared_ptr<LiveExtentMap> sources_;
  const std::vector<uint32_t> extents_;
  const uint64_t size_;
  uint64_t left_;
};

}  // namespace

void copy_share(NodeContext& node, Evictor& evictor, const VersionRecord& sources,
                const CopySpec& spec) {
  node.check_open();
  if (const auto held = node.shares.find(sources.content); held && held->copies.contains(spec.arc))
    return;
  ShareCopy copy(node, sources, spec);
  if (spec.displaces != 0) {
    copy.run(evictor.take(copy.quota(), sources.info.name, copy.size()));
    return;
  }
  evictor.in_background([&] {
    Quota::ChargePtr charge = copy.quota().take(sources.info.name, copy.size());
    charge->set_reclaimable(true);
    copy.run(std::move(charge));
  });
}

}  // namespace towline::pooling
