#include <algorithm>
#include <utility>

#include <towline/engine/kv/offer_table.hpp>
#include <towline/engine/kv/protocol.hpp>
#include <towline/transport/rpc/typed_service.hpp>

namespace towline::kv {

/// Answers one peer's requests. When the peer disconnects, the offers that it has claimed fail.
class OfferTable::OfferService final : public rpc::TypedService<OfferService, OfferApi> {
 public:
  explicit OfferService(std::shared_ptr<OfferTable> table) : table_(std::move(table)) {}
  OfferService(const OfferService&) = delete;
  OfferService& operator=(const OfferService&) = delete;
  ~OfferService() override {
    for (const uint64_t number : claimed_) {
      table_->end(number, {Code::kConnection, "the offer's reader has gone, or fallen silent"});
    }
  }

  /// Any request waits for an offer that has not been made, and `AwaitLayer` otherwise waits for
  /// its layer.
  template <class Request>
  std::optional<Event> start(const Request& request) {
    const uint64_t number = request.number;
    const std::scoped_lock lock(table_->mutex_);
    if (number > table_->last_ && table_->closed_.ok()) return table_->expected_[number];
    if constexpr (std::is_same_v<Request, AwaitLayer>) {
      if (request.layer >= table_->layers_) throw FormatError("there is no layer ", request.layer);
      return table_->renew(number).ready[request.layer];
    }
    return std::nullopt;
  }

  ClaimReply handle(const ClaimOffer& request) {
    const std::scoped_lock lock(table_->mutex_);
    const OpenOffer& offer = table_->renew(request.number);
    claimed_.insert(request.number);
    return {count_ready(offer), offer.tokens, table_->geometry_, offer.pages};
  }

  ReadyLayers handle(const AwaitLayer& request) { return handle(ConfirmReads{request.number}); }

  ReadyLayers handle(const ConfirmReads& request) {
    const std::scoped_lock lock(table_->mutex_);
    return count_ready(table_->renew(request.number));
  }

  void handle(const FinishPull& request) {
    claimed_.erase(request.number);
    std::unique_lock lock(table_->mutex_);
    OpenOffer& offer = table_->renew(request.number);
    std::set<int64_t>& finished = offer.finished_ranks[request.first_layer];
    if (finished.insert(request.rank).second && std::ssize(finished) == request.readers) {
      offer.finished_layers += request.layers;
    }
    const bool last = offer.finished_layers >= table_->layers_;
    lock.unlock();
    if (const std::string_view failure = request.failure.bytes; !failure.empty()) {
      table_->end(request.number, Status::parse(failure).within("the offer's reader gave up"));
    } else if (last) {
      table_->end(request.number, {});
    }
  }

 private:
  static ReadyLayers count_ready(const OpenOffer& offer) {
    return std::ranges::find_if_not(offer.ready, &Event::done) - offer.ready.begin();
  }

  const std::shared_ptr<OfferTable> table_;
  std::set<uint64_t> claimed_;
};

std::unique_ptr<Service> OfferTable::make_service() {
  return std::make_unique<OfferService>(shared_from_this());
}

OfferTable::OpenOffer& OfferTable::renew(uint64_t number) {
  const auto found = offers_.find(number);
  if (found == offers_.end()) {
    throw RevokedError("the offer has ended: it was pulled or cancelled, or its lease lapsed");
  }
  found->second.renewed = Clock::now();
  return found->second;
}

std::pair<uint64_t, Event> OfferTable::add(std::optional<uint64_t> number, Dims pages,
                                           int64_t tokens, Duration lease) {
  OpenOffer offer{std::move(pages), tokens, lease, Clock::now(), std::vector<Event>(layers_), {}};
  const Event ended = offer.ended.read_only();
  std::unique_lock lock(mutex_);
  closed_.check();
  const uint64_t chosen = number.value_or(last_ + 1);
  if (chosen <= last_) {
    throw InvalidArgumentError("an offer's number must be above ", last_, ", not ", chosen);
  }
  offers_.emplace(chosen, std::move(offer));
  last_ = chosen;
  decltype(expected_) due;
  while (!expected_.empty() && expected_.begin()->first <= chosen) {
    due.insert(expected_.extract(expected_.begin()));
  }
  lock.unlock();
  for (const auto& [expected, made] : due) made.set();
  return {chosen, ended};
}

void OfferTable::announce(uint64_t number, size_t first, size_t end,
                          const std::optional<Event>& gate) {
  std::unique_lock lock(mutex_);
  if (!offers_.contains(number)) return;
  const auto layers = std::span(renew(number).ready).subspan(first, end - first);
  const auto open = [table = weak_from_this(), number,
                     ready = std::vector(layers.begin(), layers.end())](const Status& outcome) {
    if (outcome.ok()) {
      for (const Event& layer : ready) layer.set();
    } else if (const auto live = table.lock()) {
      live->end(number, outcome.within("the offer's `after` failed"));
    }
  };
  lock.unlock();
  gate ? gate->on_end(open) : open({});
}

void OfferTable::set_events(const OpenOffer& offer, const Status& outcome) {
  const Status refusal{Code::kRevoked,
                       outcome.ok() ? "the offer was pulled" : std::string_view(outcome.message())};
  for (const Event& layer : offer.ready) layer.set(refusal);
  offer.ended.set(outcome);
}

void OfferTable::end(uint64_t number, const Status& outcome) {
  std::unique_lock lock(mutex_);
  const auto taken = offers_.extract(number);
  lock.unlock();
  if (taken) set_events(taken.mapped(), outcome);
}

std::optional<Clock::time_point> OfferTable::expire_leases() {
  decltype(offers_) expired;
  std::optional<Clock::time_point> next;
  std::unique_lock lock(mutex_);
  const auto now = Clock::now();
  for (auto offer = offers_.begin(); offer != offers_.end();) {
    const Clock::time_point due = offer->second.renewed + offer->second.lease;
    if (due <= now) {
      expired.insert(offers_.extract(offer++));
    } else {
      next = std::min(due, next.value_or(due));
      ++offer;
    }
  }
  lock.unlock();
  for (const auto& [number, offer] : expired) {
    const Status why = attempt([lease = offer.lease] {
      throw TimeoutError("the offer's lease of ", format_duration(lease), " has lapsed");
    });
    set_events(offer, {Code::kTimeout, why.message()});
  }
  return next;
}

void OfferTable::end_all(const Status& why) {
  std::unique_lock lock(mutex_);
  const auto offers = std::exchange(offers_, {});
  lock.unlock();
  for (const auto& [number, offer] : offers) set_events(offer, why);
}

void OfferTable::close(const Status& why) {
  std::unique_lock lock(mutex_);
  closed_ = why;
  const auto expected = std::exchange(expected_, {});
  lock.unlock();
  end_all(why);
  for (const auto& [number, made] : expected) made.set();
}

}  // namespace towline::kv
