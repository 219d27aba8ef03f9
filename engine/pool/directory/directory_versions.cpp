// This file has the parts of `Directory` that list and remove versions.

#include <algorithm>

#include <towline/common/log.hpp>
#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/directory/keys.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>

namespace towline::pooling {
namespace {

VersionInfo info_of(const VersionRecord& record, std::span<const NodeRecord> nodes) {
  VersionInfo info = record.info;
  info.live_replicas = fewest_copies(live_part(record, nodes), record.whole());
  return info;
}

}  // namespace

uint64_t Directory::commit(VersionRecord draft, const LeasedKey& pin, uint64_t floor,
                           std::optional<uint64_t> keep) {
  const std::string& name = draft.info.name;
  const KeyStore::KeyCondition pinned = pin.unexpired();
  std::vector<KeyStore::PrefixRange> ranges{
      {keys::history(name)}, {keys::listed(draft.content)}, {pinned.key}, {keys::kEpoch}};
  if (keep) ranges.push_back({keys::versions_of(name)});
  keys::Found outdated;
  while (true) {
    auto found = store_->read(ranges).ranges;
    // If a write's answer was lost and it was sent again, the repeat fails its guards because the
    // first succeeded. The draft is then already listed.
    draft.info.version = keys::number_in(found[1]);
    if (draft.info.version != 0) break;
    if (keys::revision_of(found[2]) != pinned.revision) {
      throw ConnectionError(quote(name), " was not published: the pool's directory lost ",
                            "touch with this process meanwhile (publish it again)");
    }
    keys::VersionNumbers history = keys::VersionNumbers::in(found[0]);
    draft.info.version = history.last = std::max(history.last, floor) + 1;
    if (history.first_committed == 0) history.first_committed = history.last;
    draft.epoch = keys::epoch_in(found[3]);
    keys::Transaction listing;
    listing.put_history(name, history, keys::revision_of(found[0]));
    listing.guard(pinned.key, pinned.revision).list(draft);
    if (keep) {
      outdated = std::move(found[4]);
      outdated.resize(outdated.size() - std::min(outdated.size(), *keep - 1));
    }
    // The outdated versions usually fit in the same write, so a publish waits for the disk only
    // once.
    if (outdated.size() <= keys::Transaction::kMaxVersions) {
      for (const KeyStore::Item& item : std::exchange(outdated, {}))
        listing.unlist(item, draft.epoch);
    }
    if (listing.write(*store_)) break;
  }
  const Status rest = attempt([&] { unlist(keys::versions_of(name), std::move(outdated)); });
  if (!rest.ok()) warn(rest.within("older versions of ", quote(name), " may remain").message());
  return draft.info.version;
}

void Directory::unlist(const std::string& prefix, keys::Found versions) {
  std::set<ContentId> contents;
  for (const KeyStore::Item& item : versions)
    contents.insert(VersionRecord::parse(item.value).content);
  while (!versions.empty()) {
    const size_t count = std::min(versions.size(), keys::Transaction::kMaxVersions);
    const Epoch epoch = keys::epoch_in(read({keys::kEpoch}));
    keys::Transaction removal;
    for (const KeyStore::Item& item : std::span(versions).first(count)) removal.unlist(item, epoch);
    if (removal.write(*store_)) {
      versions.erase(versions.begin(), versions.begin() + static_cast<ptrdiff_t>(count));
      continue;
    }
    // A node has changed one of the records meanwhile.
    versions = read({prefix});
    std::erase_if(versions, [&](const KeyStore::Item& item) {
      return !contents.contains(VersionRecord::parse(item.value).content);
    });
  }
}

std::vector<VersionInfo> Directory::remove(const std::string& name, uint64_t version) {
  keys::Found found = read({version == 0 ? keys::versions_of(name) : keys::version(name, version)});
  if (found.empty()) throw_missing(name, version);
  std::vector<VersionInfo> removed;
  for (const KeyStore::Item& item : found) removed.push_back(VersionRecord::parse(item.value).info);
  unlist(keys::versions_of(name), std::move(found));
  return removed;
}

std::vector<VersionRecord> Directory::records(const std::optional<std::string>& name) {
  std::vector<VersionRecord> found;
  for (const KeyStore::Item& item : read({name ? keys::versions_of(*name) : keys::kVersions})) {
    found.push_back(VersionRecord::parse(item.value));
  }
  return found;
}

std::optional<VersionRecord> Directory::find(const std::string& name, ContentId content) {
  const uint64_t number = keys::number_in(read({keys::listed(content)}));
  if (number == 0) return std::nullopt;
  for (const KeyStore::Item& item : read({keys::version(name, number)})) {
    if (VersionRecord record = VersionRecord::parse(item.value); record.content == content)
      return record;
  }
  return std::nullopt;
}

std::vector<VersionInfo> Directory::list() {
  const std::vector<VersionRecord> listed = records();
  const std::vector<NodeRecord> running = nodes();
  std::vector<VersionInfo> infos;
  infos.reserve(listed.size());
  for (const VersionRecord& record : listed) infos.push_back(info_of(record, running));
  std::ranges::stable_sort(infos, {}, &VersionInfo::name);
  return infos;
}

std::vector<VersionStatus> Directory::status(const std::string& name) {
  flush();
  const std::vector<VersionRecord> listed = records(name);
  if (listed.empty()) throw_missing(name, 0);
  const std::vector<NodeRecord> running = nodes();
  std::vector<VersionStatus> found;
  std::vector<KeyStore::PrefixRange> ranges;
  for (const VersionRecord& record : listed) {
    VersionStatus& version = found.emplace_back();
    version.info = info_of(record, running);
    if (record.published != 0)
      version.published.emplace(std::chrono::milliseconds(record.published));
    ranges.push_back({keys::pins_of(record.content)});
  }
  const auto pins = store_->read(ranges).ranges;
  for (size_t index = 0; index < found.size(); ++index) found[index].pins = pins[index].size();
  return found;
}

void Directory::throw_missing(const std::string& name, uint64_t version) {
  constexpr size_t kLongest = 200;
  if (const auto newest = read({keys::versions_of(name), KeyStore::WhichKeys::kLast});
      version != 0 && !newest.empty()) {
    throw NotFoundError("the pool has no version ", version, " of ", quote(name),
                        " (the newest is ", VersionRecord::parse(newest[0].value).info.version,
                        ")");
  }
  std::set<std::string> names;
  for (const VersionRecord& record : records()) names.insert(record.info.name);
  names.erase(name);
  std::string held;
  for (const std::string& other : names) {
    held += text(held.empty() ? "" : ", ", held.size() > kLongest ? "..." : quote(other));
    if (held.ends_with("...")) break;
  }
  throw NotFoundError("the pool has no ", quote(name), " (it has ", held.empty() ? "nothing" : held,
                      ")");
}

}  // namespace towline::pooling
