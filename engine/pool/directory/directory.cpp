// This file has the parts of `Directory` that use leased keys: members, pins and swarms.
// directory_versions.cpp has the rest.

#include <algorithm>
#include <ranges>
#include <utility>

#include <towline/common/parse.hpp>
#include <towline/common/random.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/directory/keys.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>

namespace towline::pooling {
namespace {

/// Returns whether `newest` came after the version that a client has under the number `after`.
bool is_later(const VersionRecord& newest, Epoch epoch, uint64_t after,
              const std::optional<Directory::SeenVersion>& seen) {
  if (newest.info.version > after) return true;
  if (!seen || seen->content == newest.content) return false;
  // A newer version can have a number no higher only if the directory has lost its numbering.
  return newest.info.version == after || (seen->epoch != epoch && newest.epoch == epoch);
}

}  // namespace

Directory::Directory(std::shared_ptr<KeyStore> store, const AgentOptions& options)
    : store_(std::move(store)),
      period_(period(options)),
      longest_outage_(6 * options.peer_timeout),
      keeper_(*store_, period_) {}

Duration Directory::period(const AgentOptions& options) {
  return std::min<Duration>(options.peer_timeout / 4, std::chrono::seconds(1));
}

keys::Found Directory::read(KeyStore::PrefixRange range) {
  return std::move(store_->read({std::move(range)}).ranges[0]);
}

Directory::LeasedKeyPtr Directory::put_leased(const std::string& folder,
                                              const std::vector<KeyStore::KeyCondition>& guards,
                                              OnLeaseExpiry on_expiry) {
  std::string key = folder + hex(random_value<uint64_t>());
  const auto revision = keeper_.put(key, keys::empty_value(), guards, on_expiry);
  return revision ? std::make_unique<const LeasedKey>(keeper_, std::move(key), *revision) : nullptr;
}

void Directory::ping() { keys::epoch_in(read({keys::kEpoch})); }

void Directory::register_node(const NodeRecord& node) {
  const keys::Found found = read({keys::kEpoch});
  const Epoch epoch = keys::epoch_in(found);
  if (!found.empty() && !found[0].value.starts_with(char{kFormat})) {
    // Builds of the earlier format refuse the directory from here on.
    attempt([&] { nodes(); }).within("stop the pool's older nodes first").check();
    store_->write({{keys::kEpoch, found[0].revision}},
                  {{.key = keys::kEpoch, .value = keys::encode_value(epoch)}});
  }
  keeper_.put(keys::node(node.id), node.serialize());
}

void Directory::update_node(const NodeRecord& node) {
  keeper_.update(keys::node(node.id), node.serialize());
}

std::vector<NodeRecord> Directory::nodes() {
  keys::Found items = read({keys::kNodes});
  // A node that has restarted is there twice until its old lease lapses.
  std::ranges::sort(items, {}, &KeyStore::Item::revision);
  std::map<std::string, NodeRecord> by_address;
  for (const KeyStore::Item& item : items) {
    const NodeRecord node = NodeRecord::parse(item.value);
    by_address[node.address] = node;
  }
  const auto nodes = std::views::values(by_address);
  return {nodes.begin(), nodes.end()};
}

Directory::LeasedKeyPtr Directory::pin_draft(ContentId content) {
  return put_leased(keys::pins_of(content), {}, OnLeaseExpiry::kForget);
}

Directory::VersionLookup Directory::look_up(const std::string& name, uint64_t version) {
  // The history names the newest, unless that has been removed. etcd finds the last key of a range
  // only by reading them all.
  auto [revision, found] = store_->read(
      {{keys::kEpoch}, {version == 0 ? keys::history(name) : keys::version(name, version)}});
  keys::Found& items = found[1];
  if (version == 0 && !items.empty()) {
    items = read({keys::version(name, keys::VersionNumbers::in(items).last)});
    if (items.empty()) items = read({keys::versions_of(name), KeyStore::WhichKeys::kLast});
  }
  return {items.empty() ? std::nullopt : std::optional(std::move(items[0])),
          keys::epoch_in(found[0]), revision};
}

std::optional<Directory::PinnedRecord> Directory::try_pin(const KeyStore::Item& version,
                                                          Epoch epoch) {
  VersionRecord record = VersionRecord::parse(version.value);
  LeasedKeyPtr held = put_leased(keys::pins_of(record.content), {{version.key, version.revision}});
  if (!held) return std::nullopt;
  const SeenVersion seen{record.content, epoch};
  return PinnedRecord{std::move(record), seen, std::move(held)};
}

Directory::PinnedRecord Directory::pin(const std::string& name, uint64_t version) {
  while (true) {
    const VersionLookup found = look_up(name, version);
    if (!found.item) throw_missing(name, version);
    if (auto pinned = try_pin(*found.item, found.epoch)) return std::move(*pinned);
  }
}

Directory::PinnedRecord Directory::pin_next(const std::string& name, uint64_t after,
                                            std::optional<SeenVersion> seen,
                                            std::optional<Duration> timeout) {
  const InterruptScope stoppable = heed_closing(closed_);
  const auto start = Clock::now();
  const auto left = [&] { return timeout ? *timeout - (Clock::now() - start) : kLongestWatch; };
  for (std::optional<Clock::time_point> out_since;;) {
    std::string obstacle;
    try {
      const VersionLookup found = look_up(name, 0);
      out_since.reset();
      const auto newest =
          found.item ? std::optional(VersionRecord::parse(found.item->value)) : std::nullopt;
      if (!found.item || !newest || !is_later(*newest, found.epoch, after, seen)) {
        obstacle = newest ? text(" (the newest is ", newest->info.version, ")")
                          : " (the pool has no such name)";
        if (left() > Duration::zero()) {
          store_->await_change(keys::versions_of(name), found.revision, left());
          continue;
        }
      } else if (fewest_copies(live_part(*newest, nodes()), newest->whole()) == 0) {
        obstacle = text(" (no running node holds all of ", newest->describe(), ")");
      } else if (auto pinned = try_pin(*found.item, found.epoch)) {
        return std::move(*pinned);
      } else {
        continue;
      }
    } catch (const Error& error) {
      // A node that restarts listens a moment before it serves the directory.
      if (error.code() != Code::kConnection && error.code() != Code::kNotFound) throw;
      out_since = out_since.value_or(Clock::now());
      if (Clock::now() - *out_since > longest_outage_) throw;
      obstacle = text(" (", error.what(), ")");
    }
    if (timeout && left() <= Duration::zero()) {
      throw TimeoutError("no version of ", quote(name), after == 0 ? "" : text(" above ", after),
                         " came within ", format_duration(*timeout), obstacle);
    }
    pause_interruptibly(std::clamp(left(), Duration::zero(), period_ / 4));
  }
}

std::set<ContentId> Directory::pinned() {
  std::set<ContentId> contents;
  for (const KeyStore::Item& item : read({keys::kPins})) {
    const std::string folder = item.key.substr(std::string_view(keys::kPins).size());
    if (const auto number = to_number<uint64_t>(folder.substr(0, folder.find('/')), 16)) {
      contents.insert(ContentId{*number});
    }
  }
  return contents;
}

bool Directory::has_pins() { return !read({keys::kPins, KeyStore::WhichKeys::kFirst}).empty(); }

std::pair<std::vector<std::string>, Directory::LeasedKeyPtr> Directory::join_swarm(
    const std::string& swarm, std::string advert) {
  // The key is never restored after a lapse, since a later revision could put this reader behind
  // one that reads from it.
  const std::string folder = keys::kReaders + keys::folder(swarm);
  const std::string key = folder + hex(random_value<uint64_t>());
  LeasedKeyPtr member;
  keys::Found readers;
  try {
    const auto revision = keeper_.put(key, std::move(advert), {{key, 0}}, OnLeaseExpiry::kForget);
    member = std::make_unique<const LeasedKey>(keeper_, key, revision.value_or(0));
    readers = read({folder});
  } catch (const ConnectionError&) {
    return {};
  }
  std::ranges::sort(readers, {}, &KeyStore::Item::revision);
  std::vector<std::string> earlier;
  for (KeyStore::Item& reader : readers) {
    if (reader.revision < member->unexpired().revision) earlier.push_back(std::move(reader.value));
  }
  return {std::move(earlier), std::move(member)};
}

}  // namespace towline::pooling
