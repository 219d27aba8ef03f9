#include <algorithm>
#include <utility>

#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/client/share_locator.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>

namespace towline::pooling {

ShareLocator::ShareLocator(PeerCache& peers, Directory& directory, LiveExtentMap& live)
    : peers_(peers),
      directory_(directory),
      live_(live),
      extent_map_(live.get()),
      known_(extent_map_->record().addresses()) {
  note_progress();
}

void ShareLocator::note_progress() {
  deadline_ = Clock::now() + peers_.agent().options().peer_timeout;
  searches_ = 0;
}

bool ShareLocator::search() {
  // The second search finds a share that moved while the first was asking.
  constexpr int kPromptSearches = 2;
  if (++searches_ > 1 && Clock::now() >= deadline_) return false;
  if (searches_ > kPromptSearches) {
    pause_interruptibly(Directory::period(peers_.agent().options()) / 10);
  }
  return locate() || searches_ <= kPromptSearches;
}

bool ShareLocator::locate() {
  const VersionRecord& record = extent_map_->record();
  const Duration limit = 2 * Directory::period(peers_.agent().options());
  std::optional<VersionRecord> listed;
  std::set<std::string> members;
  const Status reached = attempt_unless_interrupted([&] {
    const InterruptScope briefly = give_up_after(limit);
    listed = directory_.find(record.info.name, record.content);
    for (const NodeRecord& node : directory_.nodes()) members.insert(node.address);
  });
  if (listed) known_.merge(listed->addresses());
  std::set<std::string> asked = known_;
  asked.merge(members);
  ShareSurvey holders = ask_holders(peers_, record, asked, limit);
  known_.merge(holders.all.addresses());
  const bool whole = fewest_copies(holders.all, record.whole()) > 0;
  extent_map_ = std::make_shared<const ExtentMap>(std::move(holders.all));
  if (whole) {
    live_.set(extent_map_);
    return std::exchange(incomplete_, false);
  }
  incomplete_ = true;
  const auto is_silent = [&](const std::string& address) {
    return holders.silent.contains(address);
  };
  // With no record to say which holders will return, any silent one may.
  if (!listed) return !reached.ok() || std::ranges::any_of(known_, is_silent);
  return std::ranges::any_of(listed->shares, [&](const VersionRecord::Share& share) {
    return share.survives_restart && is_silent(share.address);
  });
}

}  // namespace towline::pooling
