#include <algorithm>
#include <set>

#include <towline/common/process.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/kv/cache.hpp>
#include <towline/engine/kv/offer_table.hpp>
#include <towline/engine/kv/pull_job.hpp>
#include <towline/storage/layout/planner.hpp>

namespace towline {
namespace kv {
namespace {

Status cache_closed() { return {Code::kCancelled, "the KV cache was closed"}; }

}  // namespace

/// The state behind a `KvCache` and its handles. Only the cache's loop touches the running pulls
/// and the lease timer. Any thread may use the rest.
class CacheState {
 public:
  CacheState(Agent agent, const Geometry& geometry, Memory memory, const KvCacheOptions& options)
      : peers_(std::move(agent), {}),
        local_{geometry, std::move(memory), CachePlace::of(geometry, options), peers_},
        source_{peers_.agent().address(), random_value<uint64_t>(), local_.place},
        offers_(std::make_shared<OfferTable>(geometry)) {
    // The service starts now, since a pull may come before the first offer.
    if (source_.address.empty()) return;
    peers_.agent().serve(source_.name(), [offers = offers_] { return offers->make_service(); });
  }
  CacheState(const CacheState&) = delete;
  CacheState& operator=(const CacheState&) = delete;
  ~CacheState() { close(); }

  bool inherited() const { return process_.inherited(); }
  const Geometry& geometry() const { return local_.geometry; }
  const std::string& origin() const { return origin_; }

  std::pair<uint64_t, Event> add_offer(Dims pages, int64_t tokens, const KvOfferOptions& options) {
    const std::unique_lock lock = lock_open();
    if (source_.address.empty()) {
      throw InvalidArgumentError("cannot offer pages: the agent does not listen");
    }
    if (!grant_)
      grant_ = peers_.agent().expose(source_.name(), {geometry().layout(), local_.memory});
    const Duration lease = std::min(options.lease, kLongestWait);
    auto added = offers_->add(options.number, std::move(pages), tokens, lease);
    loop_->post([this, due = Clock::now() + lease] { watch_leases(due); });
    return added;
  }

  void announce(uint64_t number, size_t first, size_t end, std::optional<Event> after) {
    check_process();
    offers_->announce(number, first, end, gate_for(local_.memory, std::move(after)));
  }

  void cancel(uint64_t number) {
    if (!inherited()) offers_->end(number, {Code::kCancelled, "the offer was cancelled"});
  }

  std::shared_ptr<PullJob> make_pull(std::vector<std::string> tickets, Dims pages,
                                     KvPullOptions options) {
    check_process();
    auto assignments = assign_offers(std::move(tickets), local_.place);
    local_.memory.note_write();
    return std::make_shared<PullJob>(
        local_, loop_,
        PullSpec{std::move(assignments), std::move(pages), options.start, options.tokens,
                 gate_for(local_.memory, std::move(options.after)), options.timeout});
  }

  void renew(std::vector<std::string> tickets) {
    const std::vector<PullAssignment> assignments = assign_offers(std::move(tickets), local_.place);
    const std::unique_lock lock = lock_open();
    for (const PullAssignment& assignment : assignments) {
      const Task send = [this, ticket = assignment.ticket] {
        static_cast<void>(attempt([&] {
          if (const auto peer = peers_.find(ticket.source.address))
            OfferApi(ticket.source.name()).send(*peer, ConfirmReads{ticket.number});
        }));
      };
      peers_.dial(assignment.ticket.source.address)
          .on_end([loop = std::weak_ptr(loop_), send](const Status& /*outcome*/) {
            if (const auto live = loop.lock()) live->post(send);
          });
    }
  }

  /// Hands the job to the loop. If this throws, the job never runs.
  void start_pull(const std::shared_ptr<PullJob>& job) {
    // The entry is made here, where a failure can be thrown.
    Pulls entry{job};
    const std::unique_lock lock = lock_open();
    loop_->post([this, job, entry = std::move(entry)]() mutable {
      pulls_.merge(entry);
      job->run(*loop_, [this, place = pulls_.find(job)] { pulls_.erase(place); });
    });
  }

  void close() {
    if (inherited()) return;
    std::call_once(closing_, [this] {
      {
        const std::scoped_lock lock(mutex_);
        closed_ = true;
      }
      offers_->close(cache_closed());
      loop_->post([this] {
        lease_timer_.reset();
        // A job that ends takes itself off the list.
        for (auto next = pulls_.begin(); next != pulls_.end();) {
          std::shared_ptr(*next++)->stop(cache_closed());
        }
      });
      loop_->stop();
      grant_.reset();
      peers_.close();
    });
  }

 private:
  using Pulls = std::set<std::shared_ptr<PullJob>>;

  void check_process() const {
    if (inherited()) throw InvalidArgumentError("a forked child cannot use its parent's KV cache");
  }

  std::unique_lock<std::mutex> lock_open() {
    check_process();
    std::unique_lock lock(mutex_);
    if (closed_) cache_closed().check();
    return lock;
  }

  void watch_leases(Clock::time_point due) {
    if (!lease_timer_ || due >= timer_due_) return;
    const Status armed = attempt([&] {
      lease_timer_->start(due - Clock::now(), [this] {
        timer_due_ = Clock::time_point::max();
        if (const auto next = offers_->expire_leases()) watch_leases(*next);
      });
    });
    timer_due_ = armed.ok() ? due : Clock::time_point::max();
    // With no timer, an offer that nobody pulls would keep its pages for ever.
    if (!armed.ok()) offers_->end_all(armed.within("cannot time the offer's lease"));
  }

  const ProcessMark process_;
  pooling::PeerCache peers_;
  const LocalCache local_;
  const OfferSource source_;
  const std::string origin_ = text(source_);
  const std::shared_ptr<OfferTable> offers_;
  const std::shared_ptr<Loop> loop_ = std::make_shared<Loop>("towline-kv");

  std::once_flag closing_;
  std::mutex mutex_;
  bool closed_ = false;
  std::optional<Grant> grant_;

  Pulls pulls_;
  std::unique_ptr<Timer> lease_timer_ = std::make_unique<Timer>(*loop_);
  Clock::time_point timer_due_ = Clock::time_point::max();
};

}  // namespace kv

namespace {

void check_layer(size_t layer, size_t layers) {
  if (layer >= layers) throw InvalidArgumentError("there is no layer ", layer, " among ", layers);
}

}  // namespace

KvOffer::KvOffer(const Event& ended, std::shared_ptr<kv::CacheState> cache, uint64_t number)
    : Event(ended),
      cache_(std::move(cache)),
      number_(number),
      ticket_(KvCache::ticket(cache_->origin(), number)) {}

void KvOffer::announce(size_t layer, std::optional<Event> after) const {
  check_layer(layer, cache_->geometry().layers());
  cache_->announce(number_, layer, layer + 1, std::move(after));
}

void KvOffer::cancel() const {
  cache_->cancel(number_);
  static_cast<void>(outcome());  // This waits in case another thread is ending the offer.
}

const Event& KvPull::layer(size_t index) const {
  check_layer(index, layers_.size());
  return layers_[index];
}

Dims KvPull::failed_pages() const {
  // The layers end first, so a caller who saw one fail may be ahead of the pull's own event.
  return std::ranges::any_of(layers_, &Event::failed) ? pages_ : Dims();
}

KvCache::KvCache(Agent agent, const TensorSet& layers, const KvCacheOptions& options)
    : state_(make_process_bound<kv::CacheState>(
          std::move(agent), kv::Geometry::of(layers.layout(), options), layers.memory(), options)) {
}

KvOffer KvCache::offer(Dims pages, int64_t tokens, const KvOfferOptions& options) const {
  if (tokens < 0) throw InvalidArgumentError("cannot offer ", tokens, " tokens");
  if (options.lease <= Duration::zero()) throw InvalidArgumentError("a lease must be above 0");
  pages.resize(state_->geometry().pages_of(pages, 0, tokens).size());
  const auto [number, ended] = state_->add_offer(std::move(pages), tokens, options);
  KvOffer offer(ended, state_, number);
  if (options.layerwise) return offer;
  const Status announced =
      attempt([&, made = number] { state_->announce(made, 0, state_->geometry().layers(), {}); });
  if (!announced.ok()) offer.cancel();
  announced.check();
  return offer;
}

KvPull KvCache::pull(std::vector<std::string> tickets, Dims pages, KvPullOptions options) const {
  const kv::Geometry& geometry = state_->geometry();
  const int64_t stop = options.tokens.value_or(std::ssize(pages) * geometry.page_size());
  if (options.start < 0 || options.start > stop) {
    throw InvalidArgumentError("cannot start at token ", options.start, " of ", stop);
  }
  const std::span used = geometry.pages_of(pages, options.start, stop);
  Dims written(used.begin(), used.end());
  check_distinct(written, "page");

  const auto job = state_->make_pull(std::move(tickets), std::move(pages), std::move(options));
  std::vector<Event> layers;
  for (const Event& layer : job->layers()) layers.push_back(layer.read_only());
  KvPull pull(Transfer(job->ended(), job, state_), std::move(layers), std::move(written));
  // The pull starts last, since a caller who gets an exception has no handle to wait with.
  state_->start_pull(job);
  return pull;
}

void KvCache::renew(std::vector<std::string> tickets) const { state_->renew(std::move(tickets)); }

const std::string& KvCache::origin() const { return state_->origin(); }

std::string KvCache::ticket(std::string_view origin, uint64_t number) {
  return kv::Ticket::str(origin, number);
}

void KvCache::close() const { state_->close(); }

}  // namespace towline
