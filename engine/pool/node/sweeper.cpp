#include <algorithm>
#include <utility>

#include <towline/common/log.hpp>
#include <towline/engine/pool/node/sweeper.hpp>

namespace towline::pooling {

Sweeper::Sweeper(Shelf& shelf, Directory& directory, const AgentOptions& options)
    : shelf_(shelf),
      directory_(directory),
      grace_(options.peer_timeout),
      sweeping_("towline-sweep", Directory::period(options), [this] { run(); }),
      watching_("towline-watch", Directory::period(options) / 10, [this] { watch(); }) {}

void Sweeper::watch() {
  const Status outcome =
      attempt([&] { seen_ = directory_.await_listing(std::exchange(seen_, 0)); });
  if (outcome.ok()) sweep();
  const std::scoped_lock lock(contact_mutex_);
  contact_ = outcome;
}

Status Sweeper::contact() const {
  const std::scoped_lock lock(contact_mutex_);
  return contact_;
}

Event Sweeper::sweep() {
  stale_ = true;
  return sweeping_.poke();
}

void Sweeper::stop() {
  watching_.stop();
  sweeping_.stop();
}

void Sweeper::run() {
  const bool stale = stale_.exchange(false);
  // Before the census: whatever is held by now was pinned first, so the census cannot miss that.
  const std::vector<Record> records = shelf_.records();
  std::vector<ContentId> contents;
  contents.reserve(records.size());
  for (const Record& record : records) contents.push_back(record.content);
  if (!stale && std::ranges::equal(contents, listed_)) return;

  Directory::Census census;
  try {
    for (census = directory_.census(contents); census.epoch != epoch_;
         census = directory_.census(contents)) {
      if (!epoch_.empty()) announce(records);
      epoch_ = census.epoch;
    }
  } catch (...) {
    stale_ = true;
    throw;
  }
  std::erase_if(spared_, [](const auto& spared) { return spared.second < Clock::now(); });
  listed_.clear();
  for (size_t index = 0; index < contents.size(); ++index) {
    const auto [wanted, number] = census.uses[index];
    if (number != 0) {
      listed_.insert(contents[index]);
      shelf_.set_number(contents[index], number);
    } else if (!wanted && !spared_.contains(contents[index])) {
      shelf_.drop(contents[index]);
    }
  }
}

void Sweeper::announce(std::vector<Record> records) {
  // The newest first, so that an old version is not taken for it meanwhile.
  std::ranges::sort(records, std::greater{},
                    [](const Record& record) { return record.info.version; });
  for (const Record& record : records) {
    spared_[record.content] = Clock::now() + grace_;
    if (listed_.contains(record.content) && !directory_.announce(record)) {
      warn(text("dropping ", record.describe(), ": the name was published anew while the pool's ",
                "directory did not know of it"));
    }
  }
}

}  // namespace towline::pooling
