#include <towline/common/log.hpp>
#include <towline/engine/pool/node/upkeep.hpp>

namespace towline::pooling {

Upkeep::Upkeep(NodeContext& node, Evictor& evictor)
    : node_(node), evictor_(evictor), routine_("towline-upkeep", node.period, [this] { run(); }) {}

void Upkeep::run() {
  if (node_.leaving) return;
  const auto now = Clock::now();
  // The newest comes first. What fails is tried again in a later run.
  const auto for_each = [&](const auto& wanted, const auto& tend) {
    for (std::vector<Holding> found = node_.shares.select_copies(wanted); !found.empty();
         found.pop_back()) {
      for (const auto& held : found.back().copies) {
        static_cast<void>(attempt_unless_interrupted([&] { tend(found.back(), held.first); }));
      }
    }
  };
  // It waits a little, so that readers can find the new shares first.
  const auto is_surplus = [&](const Record& /*record*/, const HeldCopy& copy) {
    return copy.role == Role::kSurplus && now - copy.role_since > 2 * node_.period;
  };
  for_each(is_surplus, [&](const Holding& holding, Arc arc) {
    evictor_.give_up(*holding.record, arc, holding.record->wanted_copies());
  });
  // A share that has just made room is not loaded again each time that a version is removed.
  const auto is_to_load = [&](const Record& /*record*/, const HeldCopy& copy) {
    return copy.sealed && !copy.memory && copy.is_on_disk() && copy.role != Role::kSurplus &&
           (!copy.paged_out || now - *copy.paged_out > 30 * node_.period);
  };
  for_each(is_to_load, [&](const Holding& holding, Arc arc) { page_in(holding, arc); });
  if (now < next_mend_) return;
  const auto is_to_mend = [](const Record& record, const HeldCopy& copy) {
    return copy.sealed && !copy.is_on_disk() && (copy.file || (record.info.durable && copy.memory));
  };
  for_each(is_to_mend, [&](const Holding& holding, Arc arc) {
    next_mend_ = Clock::now() + 2 * node_.period;
    mend(holding, arc);
  });
}

void Upkeep::mend(const Holding& holding, Arc arc) {
  const Record& record = *holding.record;
  const HeldCopy& copy = holding.copies.at(arc);
  node_.shares.touch(record.content);
  if (copy.memory) {
    save_share(node_, evictor_, holding, arc);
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
    Plan plan;
    plan.add({extent.start, 0, extent.size});
    node_.fetcher.fetch(sources, plan, Memory(buffer), {.checksum = true, .once = true}).finish();
    written = attempt([&] { copy.file->mend(slot, {buffer->data(), extent.size}); });
    if (!written.ok()) break;
    ++node_.mended_extents;
  }
  if (written.ok()) {
    inform(text("mended this node's part of ", record.describe(), " from a replica"));
  } else if (evictor_.give_up(record, arc, 1)) {
    warn(written.within("dropped this node's damaged part of ", record.describe()).message());
  }
  node_.shares.touch(record.content);
}

void Upkeep::page_in(const Holding& holding, Arc arc) {
  const Record& record = *holding.record;
  const uint64_t size = share_size(record, arc);
  evictor_.in_background([&] {
    Quota::ChargePtr charge = node_.memory.try_take(size);
    if (!charge) return;
    charge->set_reclaimable(true);
    auto resident = Resident::allocate(size, std::move(charge));
    if (!holding.copies.at(arc).file->scan(resident->bytes().data())) return;
    resident->grant = node_.agent.expose(record.grant(arc), TensorSet::of_bytes(resident->memory));
    node_.shares.exchange(record.content, arc, std::move(resident));
  });
}

}  // namespace towline::pooling
