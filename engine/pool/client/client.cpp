#include <algorithm>

#include <towline/engine/pool/client/client.hpp>
#include <towline/transport/reader_token.hpp>

namespace towline::pooling {

PoolClient::PoolClient(std::string_view address, Agent agent)
    : address_(address),
      peers_(std::move(agent), address_.home()),
      directory_(address_.open(peers_), peers_.agent().options()),
      fetcher_(peers_, directory_),
      mirrors_(peers_, directory_, fetcher_) {}

std::shared_ptr<PoolClient> PoolClient::connect(std::string_view address, Agent agent) {
  auto client = make_process_bound<PoolClient>(address, std::move(agent));
  client->directory().ping();
  return client;
}

void PoolClient::close() {
  if (process_.inherited() || closed_.exchange(true)) return;
  fetcher_.close();
  mirrors_.clear();
  directory_.close();
  peers_.close();
  std::unique_lock lock(mutex_);
  const auto freed = std::exchange(published_copies_, {});
  lock.unlock();
}

std::shared_ptr<PublishedCopy> PoolClient::take_published_copy(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  auto taken = published_copies_.extract(name);
  return taken ? std::move(taken.mapped()) : nullptr;
}

void PoolClient::keep_published_copy(const std::string& name, std::shared_ptr<PublishedCopy> copy) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) published_copies_[name].swap(copy);
}

void PoolClient::check_may(std::string_view action) const {
  if (is_reader_token(agent().options().token)) refuse_reader(action);
}

std::vector<NodeCapacity> PoolClient::query_capacities(SweepMode sweep) {
  directory().flush();
  return pooling::query_capacities(peers_, directory_.nodes(), sweep);
}

std::string PoolClient::find_layout(LiveExtentMap& extent_map) {
  ShareLocator locator(peers(), directory_, extent_map);
  Status first_failure;
  do {
    std::string layout;
    const Status outcome = attempt_unless_interrupted(
        [&] { layout = fetch_layout(peers_, locator.extent_map().record()); });
    if (outcome.ok()) return layout;
    if (first_failure.ok()) first_failure = outcome;
    if (outcome.code() != Code::kConnection && outcome.code() != Code::kNotFound) outcome.check();
  } while (locator.search());
  first_failure.check();
  return {};
}

PoolClient::CachedLayout& PoolClient::cached_layout(const std::string& name) {
  constexpr size_t kMaxLayouts = 64;
  if (layouts_.size() >= kMaxLayouts && !layouts_.contains(name)) layouts_.clear();
  return layouts_[name];
}

VersionLayout PoolClient::layout_of(LiveExtentMap& extent_map) {
  const std::shared_ptr<const ExtentMap> opened = extent_map.get();
  const VersionRecord& record = opened->record();
  std::unique_lock lock(mutex_);
  const CachedLayout last = cached_layout(record.info.name);
  if (last.layout.tensors && last.layout_digest == record.layout_digest) return last.layout;
  lock.unlock();
  Layout whole = Layout::parse(find_layout(extent_map));
  record.check(whole.nbytes() == record.info.nbytes);
  VersionLayout layout;
  attempt([&] { layout = VersionLayout::of(std::move(whole), record.info.tensors); })
      .within("cannot open ", record.describe())
      .check();
  if (last.layout.tensors && last.layout.tensors->entries() == layout.tensors->entries()) {
    layout.tensors = last.layout.tensors;
  }
  lock.lock();
  cached_layout(record.info.name) = {record.layout_digest, layout};
  return layout;
}

uint64_t PoolClient::highest_number(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  return numbers_[name].highest;
}

std::optional<Directory::SeenVersion> PoolClient::find_seen(const std::string& name,
                                                            uint64_t number) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [version, seen] : numbers_[name].opened) {
    if (version == number) return seen;
  }
  return std::nullopt;
}

void PoolClient::note_seen(const VersionInfo& info, std::optional<Directory::SeenVersion> opened) {
  constexpr size_t kRemembered = 16;
  const std::scoped_lock lock(mutex_);
  SeenVersions& numbers = numbers_[info.name];
  numbers.highest = std::max(numbers.highest, info.version);
  if (!opened) return;
  std::erase_if(numbers.opened, [&](const auto& seen) { return seen.first == info.version; });
  numbers.opened.emplace_front(info.version, *opened);
  if (numbers.opened.size() > kRemembered) numbers.opened.pop_back();
}

}  // namespace towline::pooling
