#include <towline/common/log.hpp>
#include <towline/engine/pool/node/share_maintainer.hpp>

namespace towline::pooling {

ShareMaintainer::ShareMaintainer(NodeContext& node, Evictor& evictor)
    : node_(node), evictor_(evictor), task_("towline-upkeep", node.period, [this] { run(); }) {}

void ShareMaintainer::run() {
  if (node_.leaving) return;
  const auto now = Clock::now();
  // The newest version comes first. Whatever fails is tried again in a later run.
  const auto for_each = [&](const auto& wanted, const auto& maintain) {
    for (std::vector<HeldVersion> found = node_.shares.select_copies(wanted); !found.empty();
         found.pop_back()) {
      for (const auto& held : found.back().copies) {
        static_cast<void>(attempt_unless_interrupted([&] { maintain(found.back(), held.first); }));
      }
    }
  };
  // A surplus share stays for two periods, so that readers can find the new shares first.
  const auto is_surplus = [&](const VersionRecord& /*record*/, const HeldCopy& copy) {
    return copy.role == ShareRole::kSurplus && now - copy.role_since > 2 * node_.period;
  };
  for_each(is_surplus, [&](const HeldVersion& version, Arc arc) {
    evictor_.drop_if_replicated(*version.record, arc, version.record->wanted_copies());
  });
  // A share that was just evicted waits, or every removal of a version would load it again.
  const auto is_to_load = [&](const VersionRecord& /*record*/, const HeldCopy& copy) {
    return copy.sealed && !copy.memory && copy.is_on_disk() && copy.role != ShareRole::kSurplus &&
           (!copy.paged_out || now - *copy.paged_out > 30 * node_.period);
  };
  for_each(is_to_load, [&](const HeldVersion& version, Arc arc) { page_in(version, arc); });
  if (now < next_repair_) return;
  const auto needs_repair = [](const VersionRecord& record, const HeldCopy& copy) {
    return copy.sealed && !copy.is_on_disk() && (copy.file || (record.info.durable && copy.memory));
  };
  for_each(needs_repair, [&](const HeldVersion& version, Arc arc) {
    next_repair_ = Clock::now() + 2 * node_.period;
    repair_file(version, arc);
  });
}

void ShareMaintainer::repair_file(const HeldVersion& version, Arc arc) {
  const VersionRecord& record = *version.record;
  const HeldCopy& copy = version.copies.at(arc);
  node_.shares.touch(record.content);
  if (copy.memory) {
    save_share(node_, evictor_, version, arc);
    return;
  }
  const std::vector<uint32_t> extents = extents_on(record, arc);
  const auto sources = std::make_shared<LiveExtentMap>(record);
  const auto buffer = Allocation::create(record.extent_size);
  // If no replica can give an extent now, this throws and a later run tries again. The share is
  // dropped only when its own file does not take the bytes.
  Status written;
  for (const uint32_t slot : copy.file->damaged_slots()) {
    const Region extent = extent_region(record, extents[slot]);
    const Plan plan = plan_range(extent.start, 0, extent.size);
    node_.fetcher.fetch(sources, plan, Memory(buffer), {.checksum = true, .once = true}).finish();
    written = attempt([&] { copy.file->repair_slot(slot, {buffer->data(), extent.size}); });
    if (!written.ok()) break;
    ++node_.mended_extents;
  }
  if (written.ok()) {
    inform(text("mended this node's part of ", record.describe(), " from a replica"));
  } else if (evictor_.drop_if_replicated(record, arc, 1)) {
    warn(written.within("dropped this node's damaged part of ", record.describe()).message());
  }
  node_.shares.touch(record.content);
}

void ShareMaintainer::page_in(const HeldVersion& version, Arc arc) {
  const VersionRecord& record = *version.record;
  const uint64_t size = share_size(record, arc);
  evictor_.in_background([&] {
    Quota::ChargePtr charge = node_.memory.try_take(size);
    if (!charge) return;
    charge->set_reclaimable(true);
    auto resident = ResidentMemory::allocate(size, std::move(charge));
    if (!version.copies.at(arc).file->scan(resident->bytes().data())) return;
    resident->expose(node_.agent, record.grant(arc));
    node_.shares.exchange(record.content, arc, std::move(resident));
  });
}

}  // namespace towline::pooling
