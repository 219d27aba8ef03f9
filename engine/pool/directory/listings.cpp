#include <algorithm>

#include <towline/common/log.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/pool/directory/listings.hpp>

namespace towline::pooling {
namespace {

void begin_epoch(KeyStore& store, const keys::Found& last) {
  const std::string value = keys::encode_value(Epoch{random_value<uint64_t>() | 1U});
  store.write({{keys::kEpoch, keys::revision_of(last)}}, {{.key = keys::kEpoch, .value = value}});
}

Listings::NodeRegistration registration_in(const std::vector<keys::Found>& found) {
  return {keys::epoch_in(found[0]), keys::revision_of(found[1])};
}

}  // namespace

Listings::Revision Listings::await_change(const char* folder, Revision seen) {
  if (seen != 0) store_.await_change(folder, seen, Directory::kLongestWatch);
  return store_.read({{keys::kEpoch}}).revision;
}

Listings::DirectoryChanges Listings::changes_since(Revision seen) {
  while (true) {
    const auto [revision, found] = store_.read(
        {{keys::kEpoch}, {keys::node(self_)}, {keys::kChanged, KeyStore::WhichKeys::kAll, seen}});
    if (found[0].empty()) {
      begin_epoch(store_, {});
      continue;
    }
    DirectoryChanges changes{registration_in(found), revision, {}};
    for (const KeyStore::Item& item : found[2]) {
      changes.buckets.push_back(keys::decode_value<uint8_t>(item.value));
    }
    return changes;
  }
}

std::optional<std::vector<Listings::ContentStatus>> Listings::statuses_of(
    std::span<const VersionRecord* const> versions, NodeRegistration registration) {
  // The listing and the pins are read at one revision. A content passes from pinned to listed and
  // back with no gap, and two reads could miss both.
  std::vector<KeyStore::PrefixRange> ranges{{keys::kEpoch}, {keys::node(self_)}};
  for (const VersionRecord* version : versions) {
    ranges.push_back({keys::listed(version->content)});
    ranges.push_back({keys::pins_of(version->content), KeyStore::WhichKeys::kFirst});
  }
  const auto found = store_.read(ranges).ranges;
  if (registration_in(found) != registration) return std::nullopt;
  std::vector<ContentStatus> uses(versions.size());
  std::vector<size_t> listed;
  ranges.clear();
  for (size_t index = 0; index < versions.size(); ++index) {
    uses[index].pinned = !found[2 * index + 3].empty();
    if (const uint64_t number = keys::number_in(found[2 * index + 2]); number != 0) {
      listed.push_back(index);
      ranges.push_back({keys::version(versions[index]->info.name, number)});
    }
  }
  if (listed.empty()) return uses;
  const auto records = store_.read(ranges).ranges;
  for (size_t index = 0; index < listed.size(); ++index) {
    if (records[index].empty()) return std::nullopt;
    ContentStatus& use = uses[listed[index]];
    use.revision = records[index][0].revision;
    const VersionRecord& record = use.listed.emplace(VersionRecord::parse(records[index][0].value));
    if (record.content != versions[listed[index]]->content) return std::nullopt;
  }
  return uses;
}

bool Listings::update(const VersionRecord& record, Revision revision) {
  keys::Transaction change;
  change.guard(keys::version(record.info.name, record.info.version), revision).list(record);
  return change.write(store_).has_value();
}

bool Listings::announce(VersionRecord record) {
  const std::string& name = record.info.name;
  uint64_t& number = record.info.version;
  while (true) {
    const auto [revision, found] = store_.read({{keys::kEpoch},
                                                {keys::history(name)},
                                                {keys::listed(record.content)},
                                                {keys::announced(record.content)},
                                                {keys::version(name, number)}});
    const Epoch epoch = keys::epoch_in(found[0]);
    keys::VersionNumbers history = keys::VersionNumbers::in(found[1]);
    if (!found[2].empty()) return true;
    if (!found[3].empty() || (epoch == record.epoch && number <= history.last)) return false;
    if (found[0].empty() || epoch == record.epoch) {
      // The store has lost its keys just now, or has gone back to a backup.
      begin_epoch(store_, found[0]);
      continue;
    }
    const bool overtaken = history.first_committed != 0 && history.first_committed <= number;
    if ((overtaken || !found[4].empty()) && renumber_later_versions(record, epoch, found[1]))
      continue;
    if (!found[4].empty()) {
      ++number;  // An earlier version, from yet another epoch, has this number.
      continue;
    }
    history.last = std::max(history.last, number);
    keys::Transaction listing;
    listing.put_history(name, history, keys::revision_of(found[1]));
    listing.guard(keys::kEpoch, keys::revision_of(found[0]));
    listing.put(keys::announced(record.content), keys::empty_value()).list(record);
    if (listing.write(store_)) return true;
  }
}

bool Listings::renumber_later_versions(const VersionRecord& record, Epoch epoch,
                                       const keys::Found& history) {
  const std::string& name = record.info.name;
  keys::Found later = std::move(store_.read({{keys::versions_of(name)}}).ranges[0]);
  std::erase_if(later, [&](const KeyStore::Item& item) {
    const VersionRecord other = VersionRecord::parse(item.value);
    return other.epoch != epoch &&
           (other.info.version != record.info.version || other.published <= record.published);
  });
  if (later.empty() || VersionRecord::parse(later[0].value).info.version > record.info.version)
    return false;
  keys::VersionNumbers numbers = keys::VersionNumbers::in(history);
  const uint64_t below = std::max(numbers.last, record.info.version);
  numbers.last = below + later.size();
  numbers.first_committed = 1;  // Until all have moved, a committed version may have any number.
  Revision revision = keys::revision_of(history);
  // The newest version moves first, so that no other is taken for the newest meanwhile.
  for (; !later.empty(); later.pop_back()) {
    VersionRecord moved = VersionRecord::parse(later.back().value);
    const std::string was = moved.describe();
    moved.info.version = below + later.size();
    moved.epoch = epoch;
    if (later.size() == 1) numbers.first_committed = moved.info.version;
    keys::Transaction move;
    move.put_history(name, numbers, revision);
    const auto written = move.unlist(later.back(), epoch).list(moved).write(store_);
    if (!written) break;
    revision = *written;
    warn(text(was, " is now version ", moved.info.version,
              ": it was published before the pool's directory had heard of the older ones"));
  }
  return true;
}

void Listings::retract(const VersionRecord& record) {
  const std::string& name = record.info.name;
  while (true) {
    const auto found = store_.read({{keys::history(name)}, {keys::listed(record.content)}}).ranges;
    keys::VersionNumbers history = keys::VersionNumbers::in(found[0]);
    history.last = std::max(history.last, record.info.version);
    keys::Transaction removal;
    removal.put_history(name, history, keys::revision_of(found[0]));
    removal.put(keys::announced(record.content), keys::empty_value());
    if (const uint64_t number = keys::number_in(found[1]); number != 0) {
      const auto listed = store_.read({{keys::version(name, number)}}).ranges[0];
      for (const KeyStore::Item& item : listed) removal.unlist(item, Epoch::kNone);
    }
    if (removal.write(store_)) return;
  }
}

uint64_t Listings::offer(VersionRecord record, const Directory::LeasedKey& pin, uint64_t ordinal,
                         uint64_t number) {
  const std::string name = record.info.name;
  const std::string address = record.shares.at(0).address;
  const ContentId content = record.content;
  // This key holds the content that a node at this address offered last.
  const std::string served = "served/" + keys::folder(name) + keys::folder(address) + hex(ordinal);
  const auto found =
      store_.read({{served}, {keys::announced(content)}, {keys::listed(content)}}).ranges;
  const ContentId last{keys::number_in(found[0])};
  const bool other_files = !found[0].empty() && last != content;
  if (found[2].empty() && (found[1].empty() || other_files)) {
    record.info.version = number;
    if (number == 0 || other_files || !announce(record)) {
      directory_.commit(std::move(record), pin);
    }
  }
  // The version that the earlier files made is gone with them, unless some node has a copy.
  if (const auto old = other_files ? directory_.find(name, last) : std::nullopt) {
    const auto is_gone = [&](const VersionRecord::Share& share) {
      return share.address == address && share.node != self_;
    };
    if (std::ranges::all_of(old->shares, is_gone)) {
      directory_.remove(name, old->info.version);
      inform(text("removed ", old->describe(), ", whose files have been replaced"));
    }
  }
  if (last != content || found[1].empty()) {
    keys::Transaction note;
    note.put(served, keys::encode_value(content));
    note.put(keys::announced(content), keys::empty_value()).write(store_);
  }
  return keys::number_in(store_.read({{keys::listed(content)}}).ranges[0]);
}

}  // namespace towline::pooling
