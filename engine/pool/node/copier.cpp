#include <towline/common/steps.hpp>
#include <towline/engine/pool/node/copier.hpp>

namespace towline::pooling {
namespace {

/// One copy, from the taking of its room to its entry in the table.
class ShareCopy {
 public:
  ShareCopy(NodeContext& node, const Record& sources, const CopyOrder& order)
      : node_(node),
        order_(order),
        record_(sources),
        sources_(std::make_shared<LiveExtentMap>(sources)),
        extents_(extents_on(sources, sources.checked(order.arc))),
        size_(share_size(sources, order.arc)),
        left_(size_) {
    node_.repairing += left_;
  }
  ShareCopy(const ShareCopy&) = delete;
  ShareCopy& operator=(const ShareCopy&) = delete;
  ~ShareCopy() { node_.repairing -= left_; }

  Quota& quota() const { return record_.info.durable ? node_.data_folder().quota() : node_.memory; }
  uint64_t size() const { return size_; }

  void run(Quota::ChargePtr charge) {
    const Holding version{std::make_shared<const Record>(record_),
                          std::make_shared<const std::string>(fetch_layout(node_.roster, record_))};
    HeldCopy copy{.role = order_.displaces != 0 ? Role::kReplica : Role::kSpare, .order = order_};
    std::unique_ptr<Resident> resident;
    if (record_.info.durable) {
      copy.file = node_.data_folder().create_share(version.header(order_.arc), std::move(charge));
      const Memory buffer(
          Allocation::create(std::min(size_, std::max(kStepBytes, record_.extent_size))));
      in_batches([&](uint64_t first, uint64_t count) {
        const uint64_t bytes = fetch(first, count, buffer, 0);
        if (bytes > 0) copy.file->write(first, {buffer.spans()[0].data, bytes});
      });
      copy.file->commit();
    } else {
      resident = Resident::allocate(size_, std::move(charge));
      in_batches(
          [&](uint64_t first, uint64_t count) { fetch(first, count, resident->memory, first); });
      resident->grant =
          node_.agent.expose(record_.grant(order_.arc), TensorSet::of_bytes(resident->memory));
    }
    node_.shares.add(version, order_.arc, std::move(copy), std::move(resident));
  }

 private:
  void in_batches(const std::function<void(uint64_t first, uint64_t count)>& move) {
    // It works for three tenths of the time while anything is pinned. A node cannot tell whether it
    // is being read, since RDMA reads pass it by.
    constexpr double kRestPerWork = 7.0 / 3;
    for (uint64_t first = 0; first < extents_.size();) {
      node_.check_open();
      const bool gentle = order_.urgent == 0 && node_.directory.has_pins();
      const uint64_t most =
          std::max<uint64_t>(1, (gentle ? kStepBytes / 8 : kStepBytes) / record_.extent_size);
      const uint64_t count = std::min(most, extents_.size() - first);
      const auto start = Clock::now();
      move(first, count);
      first += count;
      const auto now = Clock::now();
      const auto rested = now + std::chrono::duration_cast<Duration>((now - start) * kRestPerWork);
      if (gentle && first < extents_.size()) pause_until(rested);
      heed_interrupts_now();
    }
  }

  /// Reads `count` slots from `first` on, to those of `into` from `target` on. Returns their size.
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
  const CopyOrder& order_;
  const Record& record_;
  const std::shared_ptr<LiveExtentMap> sources_;
  const std::vector<uint32_t> extents_;
  const uint64_t size_;
  uint64_t left_;
};

}  // namespace

void copy_share(NodeContext& node, Evictor& evictor, const Record& sources,
                const CopyOrder& order) {
  node.check_open();
  if (const auto held = node.shares.find(sources.content); held && held->copies.contains(order.arc))
    return;
  ShareCopy copy(node, sources, order);
  if (order.displaces != 0) {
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
