#include <algorithm>
#include <utility>

#include <towline/common/parse.hpp>
#include <towline/common/random.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/protocol/spread.hpp>

namespace towline::pooling {
namespace {

using Item = KeyStore::Item;
using Pick = KeyStore::Range::Pick;

constexpr Duration kLongestWatch = std::chrono::seconds(30);

/// The first key that is written. It tells a store from any before it, and which format it has.
constexpr const char* kEpoch = "epoch";

void check_format(const Item& epoch) {
  if (const auto format = Decoder(epoch.value).get<uint8_t>(); format != kFormat) {
    throw MismatchError("the pool's directory is of version ", int{format}, " and this side's is ",
                        int{kFormat},
                        " (run the Towline that began it, or use another FOLDER in etcd)");
  }
}

/// No name's folder lies within another's.
std::string folder_of(std::string_view kind, std::string_view name) {
  std::string folder = text(kind, '/');
  for (const char letter : name) {
    folder += letter == '/' ? "%2F" : letter == '%' ? "%25" : std::string(1, letter);
  }
  return folder + '/';
}

std::string versions_of(std::string_view name) { return folder_of("versions", name); }
std::string version_key(const VersionInfo& info) {
  return versions_of(info.name) + hex(info.version);
}
std::string uses_of(ContentId content) { return folder_of("uses", hex(content)); }
/// It sorts before the pins.
constexpr const char* kListed = "!listed";
std::string listed_key(ContentId content) { return uses_of(content) + kListed; }
uint64_t number_in(const Item& listed) { return past_version(listed.value).get<uint64_t>(); }

KeyStore::Revision revision_of(const std::vector<Item>& found) {
  return found.empty() ? 0 : found[0].revision;
}

/// A name's numbers. It outlasts the versions, so that a number never names two contents.
struct History {
  uint64_t last = 0;
  /// The first that was committed to this store, and not announced; or 0.
  uint64_t first_committed = 0;

  static History parse(const std::vector<Item>& found) {
    return found.empty() ? History{} : past_version(found[0].value).get<History>();
  }
};

std::vector<KeyStore::Change> listing(const Record& record, const History& history) {
  return {{folder_of("history", record.info.name), versioned().put(history).take()},
          {version_key(record.info), record.serialize()},
          {listed_key(record.content), versioned().put(record.info.version).take()}};
}

std::set<NodeId> ids_of(const std::vector<NodeRecord>& nodes) {
  std::set<NodeId> ids;
  for (const NodeRecord& node : nodes) ids.insert(node.id);
  return ids;
}

VersionInfo info_of(const Record& record, const std::set<NodeId>& alive) {
  std::vector<bool> living;
  living.reserve(record.holders.size());
  for (const Record::Holder& holder : record.holders) living.push_back(alive.contains(holder.id));
  VersionInfo info = record.info;
  if (std::ranges::count(living, false) > 0) {
    info.live_replicas = Spread(record).fewest_replicas(living);
  }
  return info;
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

std::vector<Item> Directory::read(KeyStore::Range range) {
  return std::move(store_->read({std::move(range)}).ranges[0]);
}

Directory::ClaimPtr Directory::claim(const std::string& folder, std::string value,
                                     const std::vector<KeyStore::Guard>& guards,
                                     LeaseKeeper::AfterLapse after_lapse) {
  std::string key = folder + hex(random_value<uint64_t>());
  const auto revision = keeper_.hold(key, std::move(value), guards, after_lapse);
  return revision ? std::make_unique<const Claim>(keeper_, std::move(key), *revision) : nullptr;
}

void Directory::ping() {
  for (const Item& epoch : read({kEpoch})) check_format(epoch);
}

Directory::ClaimPtr Directory::register_node(const NodeRecord& node) {
  census({});
  return claim("nodes/", node.serialize());
}

std::vector<NodeRecord> Directory::nodes() {
  std::vector<Item> items = read({"nodes/"});
  // A node that has restarted is there twice until its old lease lapses.
  std::ranges::sort(items, {}, &Item::revision);
  std::map<std::string, NodeRecord> by_address;
  for (const Item& item : items) {
    const NodeRecord node = NodeRecord::parse(item.value);
    by_address[node.address] = node;
  }
  std::vector<NodeRecord> nodes;
  nodes.reserve(by_address.size());
  for (auto& [address, node] : by_address) nodes.push_back(std::move(node));
  return nodes;
}

Directory::ClaimPtr Directory::pin_draft(ContentId content) {
  return claim(uses_of(content), versioned().take(), {}, LeaseKeeper::AfterLapse::kForget);
}

uint64_t Directory::commit(Record draft, const Claim& pin, uint64_t floor) {
  const std::string history_key = folder_of("history", draft.info.name);
  const KeyStore::Guard pinned = pin.unbroken();
  while (true) {
    const auto found =
        store_->read({{history_key}, {listed_key(draft.content)}, {pinned.key}}).ranges;
    // A write that was sent again, after its answer was lost, fails on its own first success.
    if (!found[1].empty()) return number_in(found[1][0]);
    if (revision_of(found[2]) != pinned.revision) {
      throw ConnectionError(quote(draft.info.name),
                            " was not published: the pool's directory lost ",
                            "touch with this process meanwhile (publish it again)");
    }
    History history = History::parse(found[0]);
    draft.info.version = history.last = std::max(history.last, floor) + 1;
    if (history.first_committed == 0) history.first_committed = history.last;
    if (store_->write({{history_key, revision_of(found[0])}, pinned}, listing(draft, history))) {
      return history.last;
    }
  }
}

void Directory::throw_missing(const std::string& name, uint64_t version) {
  constexpr size_t kLongest = 200;
  if (const auto newest = read({versions_of(name), Pick::kLast}); version != 0 && !newest.empty()) {
    throw NotFoundError("the pool has no version ", version, " of ", quote(name),
                        " (the newest is ", Record::parse(newest[0].value).info.version, ")");
  }
  std::set<std::string> names;
  for (const Item& item : read({"versions/"})) names.insert(Record::parse(item.value).info.name);
  names.erase(name);
  std::string held;
  for (const std::string& other : names) {
    held += text(held.empty() ? "" : ", ", held.size() > kLongest ? "..." : quote(other));
    if (held.ends_with("...")) break;
  }
  throw NotFoundError("the pool has no ", quote(name), " (it has ", held.empty() ? "nothing" : held,
                      ")");
}

std::optional<Directory::Pinned> Directory::try_pin(const Item& version) {
  Record record = Record::parse(version.value);
  ClaimPtr held =
      claim(uses_of(record.content), versioned().take(), {{version.key, version.revision}});
  if (!held) return std::nullopt;
  return Pinned(std::move(record), std::move(held));
}

Directory::Pinned Directory::pin(const std::string& name, uint64_t version) {
  while (true) {
    const auto found = read({versions_of(name) + (version == 0 ? "" : hex(version)), Pick::kLast});
    if (found.empty()) throw_missing(name, version);
    if (auto pinned = try_pin(found[0])) return std::move(*pinned);
  }
}

Directory::Pinned Directory::pin_next(const std::string& name, uint64_t after,
                                      std::optional<Duration> timeout) {
  const InterruptScope stoppable = heed_closing(closed_);
  const auto start = Clock::now();
  const auto left = [&] { return timeout ? *timeout - (Clock::now() - start) : kLongestWatch; };
  for (std::optional<Clock::time_point> out_since;;) {
    std::string outage;
    try {
      const auto found = store_->read({{versions_of(name), Pick::kLast}});
      out_since.reset();
      const std::vector<Item>& newest = found.ranges[0];
      if (!newest.empty() && Record::parse(newest[0].value).info.version > after) {
        if (auto pinned = try_pin(newest[0])) return std::move(*pinned);
        continue;
      }
      if (left() > Duration::zero()) {
        store_->await_change(versions_of(name), found.revision, left());
        continue;
      }
    } catch (const Error& error) {
      // A node that restarts listens a moment before it serves the directory.
      if (error.code() != Code::kConnection && error.code() != Code::kNotFound) throw;
      out_since = out_since.value_or(Clock::now());
      if (Clock::now() - *out_since > longest_outage_) throw;
      outage = text(" (", error.what(), ")");
      pause_interruptibly(std::clamp(left(), Duration::zero(), period_ / 4));
    }
    if (timeout && left() <= Duration::zero()) {
      throw TimeoutError("no version of ", quote(name), after == 0 ? "" : text(" above ", after),
                         " came within ", format_duration(*timeout), outage);
    }
  }
}

std::vector<VersionInfo> Directory::list() {
  const std::vector<Item> versions = read({"versions/"});
  const std::set<NodeId> alive = ids_of(nodes());
  std::vector<VersionInfo> infos;
  infos.reserve(versions.size());
  for (const Item& item : versions) infos.push_back(info_of(Record::parse(item.value), alive));
  std::ranges::stable_sort(infos, {}, &VersionInfo::name);
  return infos;
}

std::vector<VersionStatus> Directory::status(const std::string& name) {
  flush();
  const std::vector<Item> versions = read({versions_of(name)});
  if (versions.empty()) throw_missing(name, 0);
  const std::set<NodeId> alive = ids_of(nodes());
  std::vector<VersionStatus> found;
  std::vector<KeyStore::Range> uses;
  for (const Item& item : versions) {
    const Record record = Record::parse(item.value);
    VersionStatus& version = found.emplace_back();
    version.info = info_of(record, alive);
    if (record.published != 0)
      version.published.emplace(std::chrono::milliseconds(record.published));
    uses.push_back({uses_of(record.content)});
  }
  const auto keys = store_->read(uses).ranges;
  for (size_t index = 0; index < found.size(); ++index) {
    found[index].pins = std::ranges::count_if(
        keys[index], [](const Item& use) { return !use.key.ends_with(kListed); });
  }
  return found;
}

std::vector<VersionInfo> Directory::unlist(std::span<const Item> versions) {
  std::vector<VersionInfo> removed;
  std::vector<KeyStore::Change> deletions;
  for (const Item& item : versions) {
    const Record record = Record::parse(item.value);
    removed.push_back(record.info);
    deletions.insert(deletions.end(), {{item.key}, {listed_key(record.content)}});
  }
  store_->write_in_batches(deletions);
  return removed;
}

std::vector<VersionInfo> Directory::remove(const std::string& name, uint64_t version) {
  const std::vector<Item> found = read({versions_of(name) + (version == 0 ? "" : hex(version))});
  if (found.empty()) throw_missing(name, version);
  return unlist(found);
}

void Directory::retain(const std::string& name, uint64_t count) {
  const std::vector<Item> found = read({versions_of(name)});
  if (found.size() > count) unlist(std::span(found).first(found.size() - count));
}

Directory::Census Directory::census(const std::vector<ContentId>& contents) {
  std::vector<KeyStore::Range> ranges{{kEpoch}};
  for (const ContentId content : contents) ranges.push_back({uses_of(content), Pick::kFirst});
  ranges.push_back({kEpoch});  // A long read is several, and the store may restart between them.
  while (true) {
    const auto found = store_->read(ranges).ranges;
    if (found.front().empty() || found.back().empty() ||
        found.front()[0].value != found.back()[0].value) {
      store_->write({{kEpoch, 0}}, {{kEpoch, versioned().put(random_value<uint64_t>()).take()}});
      continue;
    }
    check_format(found.front()[0]);
    Census census{found.front()[0].value, {}};
    for (size_t index = 0; index < contents.size(); ++index) {
      const std::vector<Item>& first = found[index + 1];
      const bool listed = !first.empty() && first[0].key == listed_key(contents[index]);
      census.uses.push_back({!first.empty(), listed ? number_in(first[0]) : 0});
    }
    return census;
  }
}

std::set<ContentId> Directory::pinned() {
  constexpr std::string_view kUses = "uses/";
  std::set<ContentId> contents;
  for (const Item& item : read({std::string(kUses)})) {
    const std::string_view folder = std::string_view(item.key).substr(kUses.size());
    const auto number = to_number<uint64_t>(folder.substr(0, folder.find('/')), 16);
    if (number && item.key != listed_key(ContentId{*number})) contents.insert(ContentId{*number});
  }
  return contents;
}

Directory::Revision Directory::await_listing(Revision seen) {
  if (seen != 0) store_->await_change("versions/", seen, kLongestWatch);
  return store_->read({{kEpoch}}).revision;
}

bool Directory::announce(const Record& record) {
  const std::string history_key = folder_of("history", record.info.name);
  // It outlasts a removal, which a holder that comes late must not undo.
  const std::string announced = folder_of("announced", hex(record.content));
  while (true) {
    const auto found =
        store_->read({{history_key}, {announced}, {version_key(record.info)}}).ranges;
    if (!found[1].empty()) return true;
    History history = History::parse(found[0]);
    const bool superseded =
        history.first_committed != 0 && history.first_committed <= record.info.version;
    if (superseded || !found[2].empty()) return false;
    history.last = std::max(history.last, record.info.version);
    std::vector<KeyStore::Change> changes = listing(record, history);
    changes.push_back({announced, versioned().take()});
    if (store_->write({{history_key, revision_of(found[0])}}, changes)) return true;
  }
}

std::pair<std::vector<std::string>, Directory::ClaimPtr> Directory::join_swarm(
    const std::string& swarm, std::string advert) {
  // Put once, and never restored: a second revision could put this reader behind its follower.
  const std::string folder = folder_of("readers", swarm);
  const std::string key = folder + hex(random_value<uint64_t>());
  ClaimPtr member;
  std::vector<Item> readers;
  try {
    const auto revision =
        keeper_.hold(key, std::move(advert), {{key, 0}}, LeaseKeeper::AfterLapse::kForget);
    member = std::make_unique<const Claim>(keeper_, key, revision.value_or(0));
    readers = read({folder});
  } catch (const ConnectionError&) {
    return {};
  }
  std::ranges::sort(readers, {}, &Item::revision);
  std::vector<std::string> earlier;
  for (Item& reader : readers) {
    if (reader.revision < member->unbroken().revision) earlier.push_back(std::move(reader.value));
  }
  return {std::move(earlier), std::move(member)};
}

}  // namespace towline::pooling
