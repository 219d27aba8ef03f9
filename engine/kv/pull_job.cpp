#include <algorithm>
#include <utility>

#include <towline/engine/kv/pull_job.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/transport/initiator/urgency.hpp>

namespace towline::kv {
namespace {

/// A pull stops starting layers at this many unconfirmed bytes. That is enough to fill any link for
/// a round trip, and few enough to wipe quickly.
constexpr uint64_t kWindowBytes = 64 * kMiB;
constexpr size_t kLeastWindowLayers = 2;

/// Returns whether a request or a read has ended well, and throws if it has failed.
bool has_succeeded(const Event& event) {
  if (!event.done()) return false;
  const Status outcome = event.outcome();
  if (outcome.code() == Code::kNotFound) {
    throw RevokedError("the cache that made the offer has gone (", outcome.message(), ")");
  }
  outcome.check();
  return true;
}

}  // namespace

void PullJob::run(Loop& loop, Task on_end) {
  on_end_ = std::move(on_end);
  failure_ = attempt([&] {
    running_ = loop.keep_running();
    if (const std::optional<Duration> limit = spec_.timeout) {
      deadline_.emplace(loop).start(*limit, [weak = weak_from_this(), limit = *limit] {
        if (const auto self = weak.lock()) {
          self->stop(attempt(
              [&] { throw TimeoutError("it did not finish within ", format_duration(limit)); }));
        }
      });
    }
    for (const PullAssignment& assignment : spec_.assignments) {
      offers_.push_back({assignment, local_.peers.dial(assignment.ticket.source.address)});
      wake_after(offers_.back().dialed);
    }
    if (spec_.gate) wake_after(*spec_.gate);
  });
  advance();
}

void PullJob::request_stop() {
  const auto loop = loop_.lock();
  if (!loop || loop->inherited()) return;
  loop->post([self = shared_from_this()] { self->stop({Code::kCancelled, "it was cancelled"}); });
}

void PullJob::stop(const Status& why) {
  if (failure_.ok()) failure_ = why;
  advance();
}

void PullJob::post_after(const Event& event, Task task) const {
  event.on_end([loop = loop_, task = std::move(task)](const Status& /*outcome*/) {
    if (const auto live = loop.lock()) live->post(task);
  });
}

void PullJob::wake_after(const Event& event) {
  post_after(event, [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->advance();
  });
}

template <class Request>
rpc::PendingReply<typename Request::Reply> PullJob::ask(const RemoteOffer& offer,
                                                        const Request& request) {
  const OfferSource& source = offer.assignment.ticket.source;
  if (!offer.peer) throw ConnectionError(source.address, " has hung up");
  auto reply = OfferApi(source.name()).ask(*offer.peer, request);
  wake_after(reply.answered());
  return reply;
}

void PullJob::advance() {
  if (ended_.done()) return;
  if (failure_.ok()) {
    failure_ = attempt([&] {
      for (RemoteOffer& offer : offers_) poll_offer(offer);
      confirm();
      fill_window();
    });
  }
  if (!failure_.ok()) {
    wind_down();
  } else if (window_.finished() == layers_.size()) {
    end();
  }
}

void PullJob::poll_offer(RemoteOffer& offer) {
  const Ticket& ticket = offer.assignment.ticket;
  if (!offer.peer) {
    if (!offer.dialed.done()) return;
    offer.dialed.outcome().check();
    offer.peer = local_.peers.find(ticket.source.address);
    offer.claim = ask(offer, ClaimOffer{ticket.number});
  }
  if (offer.claim && has_succeeded(offer.claim->answered())) {
    map_pages(offer, offer.claim->get());
    offer.claim.reset();
  }
  if (offer.next_layer && has_succeeded(offer.next_layer->answered())) {
    offer.ready = offer.next_layer->get();
    offer.next_layer.reset();
  }
  if (offer.map && !offer.next_layer && offer.ready < awaited_layers(offer)) {
    offer.next_layer = ask(offer, AwaitLayer{ticket.number, offer.ready});
  }
}

ReadyLayers PullJob::awaited_layers(const RemoteOffer& offer) const {
  const IndexRange& theirs = offer.assignment.ticket.source.place.layers;
  return theirs.within(local_.place.layers).end() - theirs.first;
}

bool PullJob::is_ready(const RemoteOffer& offer, size_t layer) const {
  const IndexRange& theirs = offer.assignment.ticket.source.place.layers;
  const int64_t index = local_.place.layers.first + static_cast<int64_t>(layer) - theirs.first;
  return offer.map && (index >= theirs.count || std::cmp_greater(offer.ready, index));
}

FinishPull PullJob::finish_request(const RemoteOffer& offer) const {
  const auto& [source, number] = offer.assignment.ticket;
  const IndexRange layers = source.place.layers.within(local_.place.layers);
  return {number,
          local_.place.rank,
          offer.assignment.readers,
          layers.first,
          static_cast<uint64_t>(layers.count),
          {}};
}

void PullJob::map_pages(RemoteOffer& offer, const ClaimReply& claimed) {
  const Geometry geometry = Geometry::parse(claimed.geometry);
  const int64_t offered = claimed.tokens;
  if (offered != offered_tokens_.value_or(offered)) {
    throw MismatchError("the offers differ in their number of tokens");
  }
  offered_tokens_ = offered;
  const int64_t stop = spec_.stop.value_or(offered);
  if (offered < std::max(stop, spec_.start)) {
    throw MismatchError("the offer has ", offered, " tokens, and ", std::max(stop, spec_.start),
                        " were asked for");
  }
  const PullAssignment& assignment = offer.assignment;
  offer.map =
      PageMap({geometry, assignment.ticket.source.place, claimed.pages},
              {local_.geometry, local_.place, spec_.table}, assignment.heads, spec_.start, stop);
  // With nothing to read, there is no layer to wait for.
  offer.ready = offer.map->empty() ? geometry.layers() : claimed.ready;
}

void PullJob::confirm() {
  bool awaiting = false;
  for (const RemoteOffer& offer : offers_) {
    if (offer.confirmation && !has_succeeded(*offer.confirmation)) awaiting = true;
  }
  for (; !awaiting && confirming_ > 0; --confirming_) {
    window_.pop();
    // The last layer's event is set in `end`, together with the pull's own.
    if (window_.finished() < layers_.size()) layers_[window_.finished() - 1].set();
  }

  // Every read is checked, even behind one that is still running, so a failure is seen at once.
  size_t landed = 0;
  bool all_landed = true;
  for (const LayerTransfers& layer : window_.in_flight()) {
    for (const Transfer& read : layer.reads) all_landed &= has_succeeded(read);
    if (all_landed) ++landed;
  }
  if (awaiting || landed == 0) return;
  confirming_ = landed;
  const bool finishes = window_.finished() + landed == layers_.size();
  for (RemoteOffer& offer : offers_) {
    const uint64_t number = offer.assignment.ticket.number;
    offer.confirmation = finishes ? ask(offer, finish_request(offer)).answered()
                                  : ask(offer, ConfirmReads{number}).answered();
  }
  finishing_ = finishes;
  if (offers_.empty()) confirm();
}

void PullJob::fill_window() {
  if (spec_.gate) {
    if (!spec_.gate->done()) return;
    spec_.gate->outcome().within("its `after` failed").check();
    spec_.gate.reset();
  }
  uint64_t unconfirmed = 0;
  for (const LayerTransfers& layer : window_.in_flight()) unconfirmed += layer.nbytes;
  const auto can_start = [&](size_t layer) {
    const auto has_layer = [&](const RemoteOffer& offer) { return is_ready(offer, layer); };
    return (unconfirmed < kWindowBytes || window_.in_flight().size() < kLeastWindowLayers) &&
           std::ranges::all_of(offers_, has_layer);
  };
  bool any_empty = false;
  window_.fill(can_start, [&](size_t layer) {
    LayerTransfers started = start_layer(layer);
    unconfirmed += started.nbytes;
    any_empty |= started.reads.empty();
    return started;
  });
  if (any_empty) confirm();  // A layer with no reads has no event that would wake the job.
}

// If this throws, or the window cannot take the result, the layer's reads are cancelled at once.
PullJob::LayerTransfers PullJob::start_layer(size_t layer) {
  layers_started_ = layer + 1;
  LayerTransfers started;
  started.reads.reserve(offers_.size());
  for (const RemoteOffer& offer : offers_) {
    if (!offer.map || !offer.peer) continue;
    Plan plan = offer.map->plan(layer);
    if (plan.nbytes() == 0) continue;
    started.nbytes += plan.nbytes();
    const bool urgent = is_urgent_by_default(plan.nbytes() * offers_.size() * layers_.size());
    started.reads.push_back(offer.peer->read_planned(offer.assignment.ticket.source.name(),
                                                     {local_.memory, std::move(plan), urgent}));
    wake_after(started.reads.back());
  }
  return started;
}

void PullJob::wind_down() {
  bool quiet = true;
  for (const LayerTransfers& layer : window_.in_flight()) {
    for (const Transfer& read : layer.reads) {
      read.request_stop();
      quiet = quiet && read.done();
    }
  }
  if (!quiet) return;
  for (const RemoteOffer& offer : offers_) {
    // An offer that cannot be told ends when its lease lapses.
    if (!finishing_) static_cast<void>(attempt([&] { send_failure(offer); }));
  }
  if (const Status wiped = attempt([&] { wipe(); }); !wiped.ok()) {
    failure_ = failure_.within(wiped.within("its pages could not be wiped").message());
  }
  end();
}

// The source may still be being dialed, so the task that tells it may outlive this job.
void PullJob::send_failure(const RemoteOffer& offer) const {
  const Task send = [&local = local_, source = offer.assignment.ticket.source,
                     request = finish_request(offer), status = failure_.serialize()]() mutable {
    request.failure = {status};
    if (const std::optional<Peer> peer = local.peers.find(source.address))
      OfferApi(source.name()).send(*peer, request);
  };
  offer.dialed.done() ? send() : post_after(offer.dialed, send);
}

/// Zeroes what was read and not confirmed. It may be another request's data, if the offer had ended
/// meanwhile.
void PullJob::wipe() {
  constexpr uint64_t kZeros = kMiB;
  Plan plan;
  for (size_t layer = window_.finished(); layer < layers_started_; ++layer) {
    for (const RemoteOffer& offer : offers_) {
      if (!offer.map) continue;
      if (!local_.memory.on_device()) {
        offer.map->wipe(layer, local_.memory);
        continue;
      }
      const Plan read = offer.map->plan(layer);
      for (Plan::Cursor cursor(read); !cursor.done();) {
        Run run = cursor.take(kZeros);
        run.source = run.source_stride = 0;
        plan.add(run);
      }
    }
  }
  if (plan.nbytes() > 0) copy_now(plan, Memory(Allocation::create(kZeros)), local_.memory);
}

void PullJob::end() {
  const auto self = shared_from_this();
  const std::shared_ptr<void> running = std::exchange(running_, nullptr);
  deadline_.reset();
  window_.in_flight().clear();
  offers_.clear();
  const Status outcome = failure_.within("cannot pull the request's pages");
  for (const Event& layer : layers_) layer.set(outcome);
  ended_.set(outcome);
  std::exchange(on_end_, {})();
}

}  // namespace towline::kv
