#include <algorithm>
#include <utility>

#include <towline/common/background.hpp>
#include <towline/engine/pool/directory/keys.hpp>
#include <towline/engine/pool/node/share_table.hpp>

namespace towline::pooling {
namespace {

bool is_mappable(const Memory& memory) {
  const std::span spans = memory.spans();
  return spans.size() == 1 && spans[0].owner->file() && spans[0].size == spans[0].owner->size();
}

std::optional<EvictionKind> eviction_of(const VersionRecord& record, const HeldCopy& copy,
                                        Quota::Medium medium) {
  using enum EvictionKind;
  const bool extra = copy.role != ShareRole::kReplica;
  const bool in_memory = medium == Quota::Medium::kMemory;
  if (!copy.sealed || (in_memory ? !copy.memory : !copy.file)) return std::nullopt;
  if (in_memory && record.info.durable && copy.is_on_disk()) return extra ? kNeedless : kCached;
  if (!in_memory && !record.info.durable && copy.memory) return kNeedless;
  return extra ? std::optional(kSpare) : std::nullopt;
}

}  // namespace

void throw_draft_freed() {
  throw ConnectionError("the node has freed the draft, since the pool's directory lost touch with ",
                        "its publisher (publish it again)");
}

std::unique_ptr<ResidentMemory> ResidentMemory::allocate(uint64_t size, Quota::ChargePtr charge) {
  // Below this size, mapping costs a reader more than copying.
  constexpr uint64_t kLeastShared = kMiB;
  auto pages = Allocation::create(size, size < kLeastShared ? Sharing::kPrivate : Sharing::kShared);
  // Large memory is freed in the background, so that a publish does not wait while the version that
  // it replaces is unmapped. Unmapping is several times quicker than filling new memory, so the
  // node does not outgrow its capacity meanwhile.
  if (size >= kLeastShared) pages = {slow_to_free(pages), pages.get()};
  return std::make_unique<ResidentMemory>(std::move(charge), Memory(pages));
}

std::span<std::byte> ResidentMemory::bytes() const {
  return {memory.size() == 0 ? nullptr : memory.spans()[0].data, memory.size()};
}

void ShareTable::refresh(VersionEntry& entry) {
  forget_victims(entry);
  const VersionRecord& record = *entry.version.record;
  for (auto& held : entry.version.copies) {
    HeldCopy& copy = held.second;
    const std::unique_ptr<ResidentMemory>& resident = entry.residents[held.first];
    copy.memory = resident ? std::optional(resident->memory) : std::nullopt;
    const auto offer = [&](Quota::Medium medium) {
      const auto kind = eviction_of(record, copy, medium);
      if (!kind) return false;
      const EvictionCandidate victim{*kind, record.published, record.content, held.first};
      entry.victims.emplace_back(medium, victim);
      return victims_[medium].insert(victim).second;
    };
    if (resident) {
      const bool is_victim = offer(Quota::Medium::kMemory);
      resident->charge->set_reclaimable(is_victim);
      for (const auto& [allocation, charge] : resident->shared_charges)
        charge->set_reclaimable(is_victim);
    }
    if (copy.file) copy.file->set_reclaimable(offer(Quota::Medium::kDisk));
  }
}

void ShareTable::forget_victims(VersionEntry& entry) {
  for (const auto& [medium, victim] : std::exchange(entry.victims, {}))
    victims_[medium].erase(victim);
}

std::optional<EvictionCandidate> ShareTable::next_victim(
    Quota::Medium medium, const std::optional<EvictionCandidate>& after) const {
  const std::scoped_lock lock(mutex_);
  const auto found = victims_.find(medium);
  if (found == victims_.end()) return std::nullopt;
  const auto next = after ? found->second.upper_bound(*after) : found->second.begin();
  return next == found->second.end() ? std::nullopt : std::optional(*next);
}

void ShareTable::add(HeldVersion version, Arc arc, HeldCopy copy,
                     std::unique_ptr<ResidentMemory> resident) {
  const ContentId content = version.record->content;
  version.copies.clear();
  std::unique_lock lock(mutex_);
  VersionEntry& entry = entries_.try_emplace(content, VersionEntry{version}).first->second;
  if (!entry.version.layout) entry.version = std::move(version);
  touched_.insert(content);
  if (entry.version.copies.try_emplace(arc, copy).second) {
    entry.residents[arc] = std::move(resident);
    refresh(entry);
    return;
  }
  lock.unlock();
  if (copy.file) copy.file->remove();
}

std::optional<HeldVersion> ShareTable::find(ContentId content) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(content);
  return found == entries_.end() ? std::nullopt : std::optional(found->second.version);
}

std::vector<HeldVersion> ShareTable::select(
    const std::function<bool(const HeldVersion&)>& wanted) const {
  std::vector<HeldVersion> found;
  std::unique_lock lock(mutex_);
  for (const auto& [content, entry] : entries_) {
    if (wanted(entry.version)) found.push_back(entry.version);
  }
  lock.unlock();
  std::ranges::sort(found, {}, [](const HeldVersion& version) {
    return std::pair(version.record->published, version.record->info.version);
  });
  return found;
}

std::vector<HeldVersion> ShareTable::select_copies(
    const std::function<bool(const VersionRecord&, const HeldCopy&)>& wanted) const {
  std::vector<HeldVersion> found = select([&](const HeldVersion& version) {
    return std::ranges::any_of(
        version.copies, [&](const auto& held) { return wanted(*version.record, held.second); });
  });
  for (HeldVersion& version : found) {
    std::erase_if(version.copies,
                  [&](const auto& held) { return !wanted(*version.record, held.second); });
  }
  return found;
}

std::vector<ContentId> ShareTable::contents_in(uint8_t bucket) const {
  std::vector<ContentId> contents;
  const std::scoped_lock lock(mutex_);
  for (auto next = entries_.lower_bound(ContentId{uint64_t{bucket} << 56U});
       next != entries_.end() && keys::bucket_of(next->first) == bucket; ++next) {
    contents.push_back(next->first);
  }
  return contents;
}

std::set<ContentId> ShareTable::take_touched() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(touched_, {});
}

void ShareTable::touch(ContentId content) {
  const std::scoped_lock lock(mutex_);
  touched_.insert(content);
}

std::map<std::string, uint64_t> ShareTable::bytes_by_name() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, uint64_t> bytes;
  for (const auto& [content, entry] : entries_) {
    uint64_t& total = bytes[entry.version.record->info.name];
    for (const auto& [arc, resident] : entry.residents)
      total += resident ? resident->memory.size() : 0;
    if (entry.whole) total += entry.whole->memory.size();
  }
  return bytes;
}

void ShareTable::edit(ContentId content, const std::function<void(HeldVersion&)>& change) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(content);
  if (found == entries_.end()) return;
  change(found->second.version);
  refresh(found->second);
}

bool ShareTable::edit(ContentId content, Arc arc, const std::function<void(HeldCopy&)>& change) {
  bool held = false;
  edit(content, [&](HeldVersion& version) {
    const auto found = version.copies.find(arc);
    held = found != version.copies.end();
    if (held) change(found->second);
  });
  return held;
}

std::unique_ptr<ResidentMemory> ShareTable::exchange(ContentId content, Arc arc,
                                                     std::unique_ptr<ResidentMemory> resident) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(content);
  if (found != entries_.end() && found->second.version.copies.contains(arc)) {
    found->second.residents[arc].swap(resident);
    refresh(found->second);
  }
  return resident;
}

Quota::ChargePtr ShareTable::share_charge(ContentId content, const Allocation& allocation) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(content);
  if (found == entries_.end()) return nullptr;
  for (const auto& [arc, resident] : found->second.residents) {
    if (!resident) continue;
    const auto shared = resident->shared_charges.find(&allocation);
    if (shared != resident->shared_charges.end()) return shared->second->share();
    const auto is_it = [&](const Span& span) { return span.owner.get() == &allocation; };
    if (std::ranges::any_of(resident->memory.spans(), is_it)) return resident->charge->share();
  }
  return nullptr;
}

std::vector<ContentId> ShareTable::list_sharing_memory() const {
  const auto is_shared = [](const auto& held) { return held.second->is_shared(); };
  const auto shares_memory = [&](const auto& held) {
    const ResidentMemory* resident = held.second.get();
    return resident != nullptr && (resident->charge->is_shared() ||
                                   std::ranges::any_of(resident->shared_charges, is_shared));
  };
  std::vector<ContentId> contents;
  const std::scoped_lock lock(mutex_);
  for (const auto& [content, entry] : entries_) {
    if (std::ranges::any_of(entry.residents, shares_memory)) contents.push_back(content);
  }
  return contents;
}

std::optional<ShareTable::MappableCopy> ShareTable::find_mappable(ContentId content) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(content);
  if (found == entries_.end()) return std::nullopt;
  const HeldVersion& version = found->second.version;
  const std::unique_ptr<ResidentMemory>& whole = found->second.whole;
  for (const auto& [arc, copy] : version.copies) {
    if (arc.count == version.record->extents() && copy.memory && is_mappable(*copy.memory)) {
      return MappableCopy{version.record->grant(arc), Transfer::all({}).read_only()};
    }
  }
  if (!whole || !whole->grant || !whole->filling || whole->filling->failed()) return std::nullopt;
  return MappableCopy{whole->grant->name(), whole->filling->read_only()};
}

void ShareTable::set_gathered(const VersionRecord& record, std::unique_ptr<ResidentMemory> whole) {
  VersionEntry fresh{{std::make_shared<const VersionRecord>(record)}};
  const std::scoped_lock lock(mutex_);
  entries_.try_emplace(record.content, std::move(fresh)).first->second.whole.swap(whole);
  touched_.insert(record.content);
}

void ShareTable::drop(ContentId content) {
  std::unique_lock lock(mutex_);
  const auto dropped = entries_.extract(content);
  if (!dropped) return;
  forget_victims(dropped.mapped());
  lock.unlock();
  for (const auto& [arc, copy] : dropped.mapped().version.copies) {
    if (copy.file) copy.file->remove();
  }
}

void ShareTable::drop(ContentId content, Arc arc) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(content);
  if (found == entries_.end()) return;
  const auto resident = found->second.residents.extract(arc);
  const auto copy = found->second.version.copies.extract(arc);
  refresh(found->second);
  touched_.insert(content);
  lock.unlock();
  if (copy && copy.mapped().file) copy.mapped().file->remove();
}

void ShareTable::drop_if_empty(ContentId content) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(content);
  if (found == entries_.end() || touched_.contains(content)) return;
  if (found->second.version.copies.empty() && !found->second.whole) entries_.erase(found);
}

}  // namespace towline::pooling
