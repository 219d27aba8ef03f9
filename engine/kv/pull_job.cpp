#include <algorithm>
#include <utility>

#include <towline/engine/kv/protocol.hpp>
#include <towline/engine/kv/pull_job.hpp>
#include <towline/storage/layout/copy.hpp>

namespace towline::kv {
namespace {

/// Enough unconfirmed bytes to fill any link for a round trip, and few enough to wipe quickly.
constexpr uint64_t kWindowBytes = 64 * kMiB;
constexpr size_t kLeastWindowLayers = 2;
/// Of a whole pull. Urgent transfers share one stream, so a large one is faster without.
constexpr uint64_t kMostUrgent = 4 * kMiB;

/// For a request or a read that has ended.
void check_answer(const Event& ended) {
  const Status outcome = ended.outcome();
  if (outcome.code() == Code::kNotFound) {
    throw RevokedError("the cache that made the offer has gone (", outcome.message(), ")");
  }
  outcome.check();
}

}  // namespace

PullJob::PullJob(const Home& home, const std::shared_ptr<Loop>& loop, Order order)
    : home_(home), loop_(loop), order_(std::move(order)), layers_(home.geometry.layers()) {}

void PullJob::run(Loop& loop, Task on_end) {
  on_end_ = std::move(on_end);
  failure_ = attempt([&] {
    running_ = loop.keep_running();
    if (const std::optional<Duration> limit = order_.timeout) {
      deadline_.emplace(loop).start(*limit, [weak = weak_from_this(), limit = *limit] {
        if (const auto self = weak.lock()) {
          self->stop(attempt(
              [&] { throw TimeoutError("it did not finish within ", format_duration(limit)); }));
        }
      });
    }
    for (const Errand& errand : order_.errands) {
      sources_.push_back({errand, home_.roster.dial(errand.ticket.origin.address)});
      wake_after(sources_.back().dialed);
    }
    if (order_.gate) wake_after(*order_.gate);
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

PullJob::Question PullJob::ask(const Source& source, const std::string& request) {
  if (!source.peer) throw ConnectionError(source.errand.ticket.origin.address, " has hung up");
  const auto answer = std::make_shared<std::string>();
  const Event answered = source.peer->ask(source.errand.ticket.origin.name(), request, answer);
  wake_after(answered);
  return {answered, answer};
}

std::optional<std::string> PullJob::collect(std::optional<Question>& question) {
  if (!question || !question->answered.done()) return std::nullopt;
  const Question asked = std::move(*question);
  question.reset();
  check_answer(asked.answered);
  return std::move(*asked.answer);
}

void PullJob::advance() {
  if (ended_.done()) return;
  if (failure_.ok()) {
    failure_ = attempt([&] {
      for (Source& source : sources_) consult(source);
      confirm();
      launch();
    });
  }
  if (!failure_.ok()) {
    wind_down();
  } else if (settled_ == layers_.size()) {
    end();
  }
}

void PullJob::consult(Source& source) {
  const Ticket& ticket = source.errand.ticket;
  if (!source.peer) {
    if (!source.dialed.done()) return;
    source.dialed.outcome().check();
    source.peer = home_.roster.find(ticket.origin.address);
    source.question = ask(source, request(Verb::kClaim, ticket.number).take());
  }
  if (const std::optional<std::string> answer = collect(source.question)) {
    Decoder in(*answer);
    source.ready = std::min<uint64_t>(in.get<uint64_t>(), layers_.size());
    if (!source.map) take_claim(source, in.rest());
  }
  if (source.map && !source.question && source.ready < layers_.size()) {
    source.question = ask(source, request(Verb::kAwait, ticket.number).put(source.ready).take());
  }
}

void PullJob::take_claim(Source& source, std::string_view answer) {
  Decoder in(answer);
  const auto offered = in.get<int64_t>();
  const Geometry geometry = Geometry::parse(in.get_string());
  Dims table;
  while (!in.empty()) table.push_back(in.get<int64_t>());

  if (offered != offered_.value_or(offered)) {
    throw MismatchError("the offers differ in their number of tokens");
  }
  offered_ = offered;
  const int64_t stop = order_.stop.value_or(offered);
  if (offered < std::max(stop, order_.start)) {
    throw MismatchError("the offer has ", offered, " tokens, and ", std::max(stop, order_.start),
                        " were asked for");
  }
  const Heads& heads = source.errand.heads;
  const auto within = [&](const Heads& held) {
    return heads.count == 0 ? 0 : heads.first - held.first;
  };
  source.map.emplace(PageMap::End{geometry, table, within(source.errand.ticket.origin.heads)},
                     PageMap::End{home_.geometry, order_.table, within(home_.heads)}, heads.count,
                     order_.start, stop);
  if (heads.count == 0 || order_.start == stop) source.ready = layers_.size();
}

std::string PullJob::finish_request(const Source& source) const {
  Encoder out = request(Verb::kFinish, source.errand.ticket.number);
  return out.put(home_.rank).put(source.errand.readers).take() +
         (failure_.ok() ? "" : failure_.serialize());
}

void PullJob::confirm() {
  for (Source& source : sources_) collect(source.confirmation);
  const auto awaits = [](const Source& source) { return source.confirmation.has_value(); };
  const bool awaiting = std::ranges::any_of(sources_, awaits);
  for (; !awaiting && confirming_ > 0; --confirming_) {
    flights_.pop_front();
    // The last layer's event comes with the pull's own.
    if (++settled_ < layers_.size()) layers_[settled_ - 1].set();
  }

  size_t landed = 0;
  for (size_t index = 0; index < flights_.size(); ++index) {
    bool done = true;
    for (const Transfer& read : flights_[index].reads) {
      if (read.done()) check_answer(read);
      done = done && read.done() && read.outcome().ok();
    }
    if (done && landed == index) ++landed;
  }
  if (awaiting || landed == 0) return;
  confirming_ = landed;
  const bool finishes = settled_ + landed == layers_.size();
  for (Source& source : sources_) {
    const uint64_t number = source.errand.ticket.number;
    source.confirmation =
        ask(source, finishes ? finish_request(source) : request(Verb::kConfirm, number).take());
  }
  finishing_ = finishes;
  if (sources_.empty()) confirm();
}

void PullJob::launch() {
  if (order_.gate) {
    if (!order_.gate->done()) return;
    order_.gate->outcome().within("its `after` failed").check();
    order_.gate.reset();
  }
  uint64_t unconfirmed = 0;
  for (const Flight& flight : flights_) unconfirmed += flight.nbytes;
  bool idle = false;
  for (size_t layer = settled_ + flights_.size(); layer < layers_.size(); ++layer) {
    const auto lacks = [&](const Source& source) { return !source.map || source.ready <= layer; };
    const bool full = unconfirmed >= kWindowBytes && flights_.size() >= kLeastWindowLayers;
    if (full || std::ranges::any_of(sources_, lacks)) break;
    Flight& flight = flights_.emplace_back();
    flight.reads.reserve(sources_.size());
    for (const Source& source : sources_) {
      if (!source.map || !source.peer) continue;
      Plan plan = source.map->plan(layer);
      if (plan.nbytes() == 0) continue;
      flight.nbytes += plan.nbytes();
      const bool urgent = plan.nbytes() * sources_.size() * layers_.size() <= kMostUrgent;
      const Transfer& read = flight.reads.emplace_back(source.peer->read_planned(
          source.errand.ticket.origin.name(), {home_.memory, std::move(plan), urgent}));
      const Status watched = attempt([&] { wake_after(read); });
      // Nothing would say when this read is quiet, so it is waited for here.
      if (!watched.ok()) read.cancel();
      watched.check();
    }
    unconfirmed += flight.nbytes;
    idle = idle || flight.reads.empty();
  }
  if (idle) confirm();  // No read will wake it for those.
}

void PullJob::wind_down() {
  bool quiet = true;
  for (const Flight& flight : flights_) {
    for (const Transfer& read : flight.reads) {
      read.request_stop();
      quiet = quiet && read.done();
    }
  }
  if (!quiet) return;
  for (const Source& source : sources_) {
    // An offer that cannot be told ends when its lease lapses.
    if (!finishing_) static_cast<void>(attempt([&] { give_up(source); }));
  }
  if (const Status wiped = attempt([&] { wipe(); }); !wiped.ok()) {
    failure_ = failure_.within(wiped.within("its pages could not be wiped").message());
  }
  end();
}

/// It may outlast this job, since the source may still be being dialled.
void PullJob::give_up(const Source& source) const {
  const Task tell = [&roster = home_.roster, origin = source.errand.ticket.origin,
                     request = finish_request(source)] {
    if (const std::optional<Peer> peer = roster.find(origin.address))
      peer->send(origin.name(), request);
  };
  if (source.dialed.done()) {
    tell();
  } else {
    post_after(source.dialed, tell);
  }
}

/// What was read and not confirmed may be another request's, if the offer had ended meanwhile.
void PullJob::wipe() {
  constexpr uint64_t kZeros = kMiB;
  Plan plan;
  for (size_t index = 0; index < flights_.size(); ++index) {
    for (const Source& source : sources_) {
      if (!source.map) continue;
      if (!home_.memory.on_device()) {
        source.map->wipe(settled_ + index, home_.memory);
        continue;
      }
      const Plan read = source.map->plan(settled_ + index);
      for (Plan::Cursor cursor(read); !cursor.done();) {
        Run run = cursor.take(kZeros);
        run.source = run.source_stride = 0;
        plan.add(run);
      }
    }
  }
  if (plan.nbytes() > 0) copy_now(plan, Memory(Allocation::create(kZeros)), home_.memory);
}

void PullJob::end() {
  const auto self = shared_from_this();
  const std::shared_ptr<void> running = std::exchange(running_, nullptr);
  deadline_.reset();
  flights_.clear();
  sources_.clear();
  const Status outcome = failure_.within("cannot pull the request's pages");
  for (const Event& layer : layers_) layer.set(outcome);
  ended_.set(outcome);
  std::exchange(on_end_, {})();
}

}  // namespace towline::kv
