#include <algorithm>
#include <utility>

#include <towline/engine/kv/offer_book.hpp>
#include <towline/engine/kv/protocol.hpp>

namespace towline::kv {

class OfferBook::Desk final : public Service {
 public:
  explicit Desk(std::shared_ptr<OfferBook> book) : book_(std::move(book)) {}
  Desk(const Desk&) = delete;
  Desk& operator=(const Desk&) = delete;
  ~Desk() override {
    for (const uint64_t number : claimed_) {
      book_->end(number, {Code::kConnection, "the offer's reader has gone, or fallen silent"});
    }
  }

  std::optional<Event> defer(std::string_view request) override {
    Decoder in(request);
    const auto verb = in.get<Verb>();
    const auto number = in.get<uint64_t>();
    const std::scoped_lock lock(book_->mutex_);
    if (number > book_->last_ && book_->closed_.ok()) return book_->expected_[number];
    if (verb != Verb::kAwait) return std::nullopt;
    const auto layer = in.get<uint64_t>();
    if (layer >= book_->layers_) throw FormatError("there is no layer ", layer);
    return book_->touch(number).ready[layer];
  }

  std::string answer(std::string_view request) override {
    Decoder in(request);
    const auto verb = in.get<Verb>();
    const auto number = in.get<uint64_t>();
    if (verb == Verb::kFinish) claimed_.erase(number);
    std::unique_lock lock(book_->mutex_);
    Entry& entry = book_->touch(number);
    Encoder out;
    out.put<uint64_t>(std::ranges::find_if_not(entry.ready, &Event::done) - entry.ready.begin());
    switch (verb) {
      case Verb::kClaim:
        claimed_.insert(number);
        out.put(entry.tokens).put_string(book_->geometry_);
        for (const int64_t page : entry.pages) out.put(page);
        return out.take();
      case Verb::kAwait:
      case Verb::kConfirm:
        return out.take();
      case Verb::kFinish: {
        entry.finished_ranks.insert(in.get<int64_t>());
        const bool last = std::ssize(entry.finished_ranks) >= in.get<int64_t>();
        lock.unlock();
        if (!in.empty()) {
          book_->end(number, Status::parse(in.rest()).within("the offer's reader gave up"));
        } else if (last) {
          book_->end(number, {});
        }
        return {};
      }
    }
    throw FormatError("the cache does not know this request");
  }

 private:
  const std::shared_ptr<OfferBook> book_;
  std::set<uint64_t> claimed_;
};

std::unique_ptr<Service> OfferBook::make_service() {
  return std::make_unique<Desk>(shared_from_this());
}

OfferBook::Entry& OfferBook::touch(uint64_t number) {
  const auto found = entries_.find(number);
  if (found == entries_.end()) {
    throw RevokedError("the offer has ended: it was pulled or cancelled, or its lease lapsed");
  }
  found->second.renewed = Clock::now();
  return found->second;
}

std::pair<uint64_t, Event> OfferBook::add(std::optional<uint64_t> number, Dims pages,
                                          int64_t tokens, Duration lease) {
  Entry entry{std::move(pages), tokens, lease, Clock::now(), std::vector<Event>(layers_), {}, {}};
  const Event ended = entry.ended.read_only();
  std::unique_lock lock(mutex_);
  closed_.check();
  const uint64_t chosen = number.value_or(last_ + 1);
  if (chosen <= last_) {
    throw InvalidArgumentError("an offer's number must be above ", last_, ", not ", chosen);
  }
  entries_.emplace(chosen, std::move(entry));
  last_ = chosen;
  decltype(expected_) due;
  while (!expected_.empty() && expected_.begin()->first <= chosen) {
    due.insert(expected_.extract(expected_.begin()));
  }
  lock.unlock();
  for (const auto& [expected, made] : due) made.set();
  return {chosen, ended};
}

void OfferBook::announce(uint64_t number, size_t first, size_t end,
                         const std::optional<Event>& gate) {
  std::unique_lock lock(mutex_);
  if (!entries_.contains(number)) return;
  const auto layers = std::span(touch(number).ready).subspan(first, end - first);
  const auto open = [book = weak_from_this(), number,
                     ready = std::vector(layers.begin(), layers.end())](const Status& outcome) {
    if (outcome.ok()) {
      for (const Event& layer : ready) layer.set();
    } else if (const auto live = book.lock()) {
      live->end(number, outcome.within("the offer's `after` failed"));
    }
  };
  lock.unlock();
  gate ? gate->on_end(open) : open({});
}

void OfferBook::settle(const Entry& entry, const Status& outcome) {
  const Status refusal{Code::kRevoked,
                       outcome.ok() ? "the offer was pulled" : std::string_view(outcome.message())};
  for (const Event& layer : entry.ready) layer.set(refusal);
  entry.ended.set(outcome);
}

void OfferBook::end(uint64_t number, const Status& outcome) {
  std::unique_lock lock(mutex_);
  const auto taken = entries_.extract(number);
  lock.unlock();
  if (taken) settle(taken.mapped(), outcome);
}

std::optional<Clock::time_point> OfferBook::lapse() {
  decltype(entries_) lapsed;
  std::optional<Clock::time_point> next;
  std::unique_lock lock(mutex_);
  const auto now = Clock::now();
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const Clock::time_point due = entry->second.renewed + entry->second.lease;
    if (due <= now) {
      lapsed.insert(entries_.extract(entry++));
    } else {
      next = std::min(due, next.value_or(due));
      ++entry;
    }
  }
  lock.unlock();
  for (const auto& [number, entry] : lapsed) {
    const Status why = attempt([lease = entry.lease] {
      throw TimeoutError("the offer's lease of ", format_duration(lease), " has lapsed");
    });
    settle(entry, {Code::kTimeout, why.message()});
  }
  return next;
}

void OfferBook::end_all(const Status& why) {
  std::unique_lock lock(mutex_);
  const auto entries = std::exchange(entries_, {});
  lock.unlock();
  for (const auto& [number, entry] : entries) settle(entry, why);
}

void OfferBook::close(const Status& why) {
  std::unique_lock lock(mutex_);
  closed_ = why;
  const auto expected = std::exchange(expected_, {});
  lock.unlock();
  end_all(why);
  for (const auto& [number, made] : expected) made.set();
}

}  // namespace towline::kv
