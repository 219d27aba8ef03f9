#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/group/inbox.hpp>

namespace towline {

std::string Letter::serialize() const {
  return Encoder().put(kind).put_string(step).put_string(body).take();
}

Letter Letter::parse(std::string_view bytes) {
  Decoder in(bytes);
  return {in.get<Kind>(), std::string(in.get_string()), std::string(in.get_string())};
}

void Inbox::join(int rank) {
  const std::scoped_lock lock(mutex_);
  if (rank < 0 || rank >= std::ssize(senders_) || senders_[rank].state != Sender::State::kAwaited) {
    throw MismatchError("the group has no place for another rank ", rank);
  }
  senders_[rank].state = Sender::State::kJoined;
}

bool Inbox::has_joined(int rank) {
  const std::scoped_lock lock(mutex_);
  return senders_[rank].state != Sender::State::kAwaited;
}

void Inbox::put(int rank, Letter letter) {
  const std::scoped_lock lock(mutex_);
  senders_[rank].letters.push_back(std::move(letter));
  changed_.notify_all();
}

void Inbox::leave(int rank) {
  const std::scoped_lock lock(mutex_);
  senders_[rank].state = Sender::State::kLeft;
  changed_.notify_all();
}

void Inbox::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool Inbox::holds(int rank, Letter::Kind kind, const std::string& step) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(senders_[rank].letters, [&](const Letter& letter) {
    return letter.kind == kind && letter.step == step;
  });
}

Status Inbox::find_failure(const std::string& step) const {
  for (const Sender& sender : senders_) {
    for (const Letter& letter : sender.letters) {
      if (letter.kind == Letter::Kind::kFailure && step.starts_with(letter.step)) {
        return Status::parse(letter.body);
      }
    }
  }
  return {};
}

Status Inbox::failure_of(const std::string& step) {
  const std::scoped_lock lock(mutex_);
  return find_failure(step);
}

Status Inbox::find_trouble(std::span<const int> ranks, const std::string& step) const {
  if (closed_) return {Code::kCancelled, "the group was closed"};
  if (Status reported = find_failure(step); !reported.ok()) return reported;
  for (const int rank : ranks) {
    if (senders_[rank].state == Sender::State::kLeft) {
      return {Code::kConnection,
              text("rank ", rank, " has gone (it exited, froze or was cut off)")};
    }
  }
  return {};
}

Status Inbox::trouble(std::span<const int> ranks, const std::string& step) {
  const std::scoped_lock lock(mutex_);
  return find_trouble(ranks, step);
}

Status Inbox::collect(std::span<const int> ranks, Letter::Kind kind, const std::string& step,
                      Duration limit, std::vector<std::string>& bodies) {
  const auto is_wanted = [&](const Letter& letter) {
    return letter.kind == kind && letter.step == step;
  };
  std::vector<int> missing(ranks.begin(), ranks.end());
  Status outcome;
  const auto decided = [&] {
    std::erase_if(missing,
                  [&](int rank) { return std::ranges::any_of(senders_[rank].letters, is_wanted); });
    // A step that every rank has finished stands, whatever happened afterwards.
    if (missing.empty() && kind == Letter::Kind::kDone) return true;
    outcome = find_trouble(missing, step);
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
    std::deque<Letter>& letters = senders_[rank].letters;
    const auto found = std::ranges::find_if(letters, is_wanted);
    bodies.push_back(std::move(found->body));
    letters.erase(letters.begin(), found + 1);
  }
  return {};
}

}  // namespace towline
