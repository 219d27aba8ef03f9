#include <utility>

#include <towline/engine/pool/node/evictor.hpp>
#include <towline/storage/layout/copy.hpp>

namespace towline::pooling {

Quota::ChargePtr Evictor::take(Quota& quota, const std::string& name, uint64_t size) {
  if (Quota::ChargePtr taken = quota.try_take(size)) return taken;
  if (size > quota.room().available()) return quota.take(name, size);
  ++waiting_;
  const std::unique_lock lock(making_room_);
  --waiting_;
  for (std::optional<EvictionCandidate> victim;
       (victim = node_.shares.next_victim(quota.medium(), victim));) {
    if (Quota::ChargePtr taken = quota.try_take(size)) return taken;
    evict(*victim, quota.medium());
  }
  return quota.take(name, size);
}

void Evictor::evict(const EvictionCandidate& victim, Quota::Medium medium) {
  ShareTable& shares = node_.shares;
  const auto edit = [&](const auto& change) { shares.edit(victim.content, victim.arc, change); };
  if (victim.kind == EvictionKind::kSpare) {
    std::shared_ptr<const VersionRecord> record;
    shares.edit(victim.content, [&](const HeldVersion& version) { record = version.record; });
    if (!record || drop_if_replicated(*record, victim.arc, record->info.replicas)) return;
    // Until the next sweep finds its role, the share counts as a replica and is not offered again.
    edit([](HeldCopy& copy) { copy.role = ShareRole::kReplica; });
    shares.touch(victim.content);
  } else if (medium == Quota::Medium::kMemory) {
    edit([](HeldCopy& copy) { copy.paged_out = Clock::now(); });
    shares.exchange(victim.content, victim.arc, nullptr);
  } else {
    std::shared_ptr<ShareFile> file;
    // A drain relies on the files that it has found or written.
    edit([&](HeldCopy& copy) {
      if (!node_.leaving) file.swap(copy.file);
    });
    shares.touch(victim.content);
    if (file) file->remove();
  }
}

void Evictor::in_background(const std::function<void()>& work) {
  const auto check = [this] {
    if (waiting_ > 0) throw CancelledError("it gave way to a new version");
  };
  check();
  const std::shared_lock lock(making_room_);
  const InterruptScope yielding(check);
  work();
}

bool Evictor::drop_if_replicated(const VersionRecord& record, Arc arc, uint64_t copies) {
  bool was_retiring = true;
  node_.shares.edit(record.content, arc,
                    [&](HeldCopy& copy) { was_retiring = std::exchange(copy.retiring, true); });
  if (was_retiring) return false;
  bool covered = false;
  const Status asked = attempt([&] {
    std::set<std::string> addresses = node_.staying_addresses(record);
    addresses.erase(node_.self.address);
    VersionRecord others =
        ask_holders(node_.peers, record, addresses, node_.reply_timeout).dependable;
    for (const ShareStatus& own : node_.held_shares(record.content)) {
      if (own.dependable != 0) others.shares.push_back({node_.self.id, {}, own.arc});
    }
    covered = fewest_copies(others, arc, node_.self.id) >= copies;
  });
  if (covered) {
    node_.shares.drop(record.content, arc);
  } else {
    node_.shares.edit(record.content, arc, [](HeldCopy& copy) { copy.retiring = false; });
  }
  asked.check();
  return covered;
}

void save_share(NodeContext& node, Evictor& evictor, const HeldVersion& version, Arc arc) {
  const VersionRecord& record = *version.record;
  const HeldCopy& copy = version.copies.at(arc);
  if (!copy.memory) throw NotFoundError("the share is not in memory");
  const Memory& memory = *copy.memory;
  DataFolder& folder = node.data_folder();
  // Each slot is staged, because adopted memory may be in many pieces, or on a device.
  const auto staging = Allocation::create(record.extent_size);
  const auto bytes_of = [&](const ShareFile& file, uint64_t slot) {
    const Plan plan = plan_range(slot * record.extent_size, 0, file.slot_size(slot));
    copy_now(plan, memory, Memory(staging));
    return std::span(staging->data(), plan.nbytes());
  };
  node.shares.touch(record.content);
  if (copy.file) {
    const Status repaired = attempt_unless_interrupted([&] {
      for (const uint32_t slot : copy.file->damaged_slots())
        copy.file->repair_slot(slot, bytes_of(*copy.file, slot));
    });
    if (repaired.ok()) return;
    node.shares.edit(record.content, arc, [](HeldCopy& held) { held.file = nullptr; });
    copy.file->remove();
  }
  // A draining node exceeds the default disk capacity rather than lose a version. It respects a
  // capacity that the user gave.
  Quota::ChargePtr charge = node.leaving && !folder.has_given_capacity()
                                ? folder.quota().count(memory.size())
                                : evictor.take(folder.quota(), record.info.name, memory.size());
  const auto file = folder.create_share(version.header(arc), std::move(charge));
  for (uint64_t slot = 0; slot < arc.count; ++slot) file->write(slot, bytes_of(*file, slot));
  file->commit();
  if (!node.shares.edit(record.content, arc, [&](HeldCopy& held) { held.file = file; }))
    file->remove();
  node.shares.touch(record.content);
}

}  // namespace towline::pooling
