#include <algorithm>

#include <towline/common/wait.hpp>
#include <towline/transport/group/rank_message_queue.hpp>

namespace towline {
namespace {

auto is_message(RankMessageKind kind, const std::string& step) {
  return [kind, &step](const RankMessage& each) { return each.kind == kind && each.step == step; };
}

}  // namespace

void RankMessageQueue::join(int rank) {
  const std::scoped_lock lock(mutex_);
  if (rank < 0 || rank >= std::ssize(senders_) || senders_[rank].joined) {
    throw MismatchError("the group has no place for another rank ", rank);
  }
  senders_[rank].joined = true;
}

bool RankMessageQueue::has_joined(int rank) {
  const std::scoped_lock lock(mutex_);
  return senders_[rank].joined;
}

void RankMessageQueue::put(int rank, RankMessage message) {
  const std::scoped_lock lock(mutex_);
  senders_[rank].messages.push_back(std::move(message));
  changed_.notify_all();
}

void RankMessageQueue::leave(int rank) {
  const std::scoped_lock lock(mutex_);
  senders_[rank].left = true;
  changed_.notify_all();
}

void RankMessageQueue::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool RankMessageQueue::holds(int rank, RankMessageKind kind, const std::string& step) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(senders_[rank].messages, is_message(kind, step));
}

Status RankMessageQueue::find_failure(std::span<const int> ranks, const std::string& step) const {
  if (closed_) return {Code::kCancelled, "the group was closed"};
  for (const Sender& sender : senders_) {
    for (const RankMessage& message : sender.messages) {
      if (message.kind == RankMessageKind::kFailure && step.starts_with(message.step)) {
        return Status::parse(message.body);
      }
    }
  }
  for (const int rank : ranks) {
    if (senders_[rank].left) {
      return {Code::kConnection,
              text("rank ", rank, " has gone (it exited, froze or was cut off)")};
    }
  }
  return {};
}

Status RankMessageQueue::failure(std::span<const int> ranks, const std::string& step) {
  const std::scoped_lock lock(mutex_);
  return find_failure(ranks, step);
}

Status RankMessageQueue::collect(std::span<const int> ranks, RankMessageKind kind,
                                 const std::string& step, Duration limit,
                                 std::map<int, std::string>& bodies) {
  const auto is_wanted = is_message(kind, step);
  std::vector<int> missing(ranks.begin(), ranks.end());
  Status outcome;
  const auto decided = [&] {
    std::erase_if(
        missing, [&](int rank) { return std::ranges::any_of(senders_[rank].messages, is_wanted); });
    // A step that every rank has finished stands, whatever happened afterwards.
    if (missing.empty() && kind == RankMessageKind::kDone) return true;
    outcome = find_failure(missing, step);
    return missing.empty() || !outcome.ok();
  };
  std::unique_lock lock(mutex_);
  if (!wait_interruptibly(changed_, lock, limit, decided)) {
    return {Code::kTimeout, text("rank ", missing.front(), " is alive, but did not come within ",
                                 format_duration(limit))};
  }
  if (!outcome.ok()) return outcome;
  // Ranks take their steps in one order, so whatever came earlier is about steps that are over.
  for (const int rank : ranks) {
    std::deque<RankMessage>& messages = senders_[rank].messages;
    const auto found = std::ranges::find_if(messages, is_wanted);
    bodies.emplace(rank, std::move(found->body));
    messages.erase(messages.begin(), found + 1);
  }
  return {};
}

}  // namespace towline
