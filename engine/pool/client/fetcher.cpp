#include <algorithm>
#include <deque>
#include <list>
#include <utility>

#include <towline/common/random.hpp>
#include <towline/common/steps.hpp>
#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/client/bounce_transfer.hpp>
#include <towline/engine/pool/client/fetcher.hpp>
#include <towline/engine/pool/client/pinned_shares.hpp>
#include <towline/transport/initiator/urgency.hpp>

namespace towline::pooling {

/// Carries out one `fetch`. Its state belongs to the fetcher's loop once it has started.
class Fetcher::VersionRead final : public Transfer::Work,
                                   public std::enable_shared_from_this<VersionRead> {
 public:
  VersionRead(Fetcher& owner, std::shared_ptr<LiveExtentMap> live, const Plan& plan, Memory into,
              const ReadOptions& options)
      : owner_(owner),
        loop_(owner.loop_),
        live_(std::move(live)),
        extent_map_(live_->get()),
        into_(std::move(into)),
        untaken_(plan.nbytes()),
        urgent_(is_urgent_by_default(plan.nbytes())),
        options_{{}, options.checksum, options.progress, options.once} {
    if (options_.progress) options_.progress->total += plan.nbytes();
    for (auto& [extent, part] : plan.split(Plan::Side::kSource, record().extent_size)) {
      const auto replicas = extent_map_->replicas_of(extent);
      for (const ExtentMap::Replica& replica : replicas) {
        const bool preferred = &replica == &replicas[(extent + owner.salt_) % replicas.size()];
        ShareQueue& queue = queues_[replica.share];
        (preferred ? queue.own : queue.others).push_back(parts_.size());
      }
      parts_.push_back({{extent, std::move(part)}});
    }
    set_aside_stranded({Code::kNotFound, "no running node holds all of it"});
  }

  const Event& ended() const { return ended_; }

  void start(const std::optional<Event>& gate) {
    const Status status = attempt([&] {
      alive_ = loop_->keep_running();
      begin(gate);
    });
    if (!status.ok()) alive_ ? stop(status) : end(status);
  }

  void request_stop() override {
    loop_->post([weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->stop({Code::kCancelled, "it was cancelled"});
    });
  }

  void stop(const Status& why) {
    if (failure_.ok()) failure_ = why;
    for (const ShareRead& read : reads_) read.transfer.request_stop();
    // A bounce read that has not begun never will, and one that has begun is waited for.
    stopped_ = true;
    if (bouncing_ && !bounce_claimed_.exchange(true)) bouncing_ = false;
    end_if_idle();
  }

 private:
  struct QueuedPart : ExtentPart {
    bool taken = false;
  };

  /// Queues the parts that one share can give. The share first takes the parts that prefer it, from
  /// the front of `own`, and then takes over other shares' parts, from the back of `others`.
  struct ShareQueue {
    std::deque<size_t> own;
    std::deque<size_t> others;
    int in_flight = 0;
    bool dialed = false;
    bool dialing = false;
    Status lost;
  };

  struct ShareRead {
    uint32_t share;
    std::vector<size_t> parts;
    Transfer transfer;
  };

  /// One read moves while the next waits behind it, so that no link falls idle.
  static constexpr int kReadsPerShare = 2;

  const VersionRecord& record() const { return extent_map_->record(); }
  std::string address_of(uint32_t share) const {
    return owner_.peers_.resolve(record().shares[share].address);
  }

  /// Calls `then` on the loop when `event` ends, unless this read has ended by then.
  template <class Then>
  void when(const Event& event, Then then) {
    event.on_end(
        [weak = weak_from_this(), loop = std::weak_ptr(loop_), then](const Status& outcome) {
          const auto running = loop.lock();
          if (!running) return;
          running->post([weak, then, outcome] {
            const auto self = weak.lock();
            if (!self || !self->alive_) return;
            const Status status = attempt([&] { then(*self, outcome); });
            if (!status.ok()) self->stop(status);
          });
        });
  }

  void begin(const std::optional<Event>& gate) {
    owner_.running_.insert(shared_from_this());
    if (owner_.closed_) {
      stop(pool_closed());
    } else if (!gate) {
      advance();
    } else {
      when(*gate, [](VersionRead& self, const Status& opened) {
        opened.ok() ? self.advance() : self.stop(opened.within("its `after` failed"));
      });
    }
  }

  void advance() {
    if (bouncing_) return;
    const Status status = attempt([&] {
      // Reads start in rounds, or the first holder would take all of a small fetch and leave none.
      for (int round = 1; round <= kReadsPerShare; ++round) {
        for (auto& [share, queue] : queues_) {
          if (failure_.ok() && queue.lost.ok() && queue.in_flight < round) start_read(share, queue);
        }
      }
    });
    status.ok() ? end_if_idle() : stop(status);
  }

  void start_read(uint32_t share, ShareQueue& queue) {
    if (untaken_ == 0 || queue.dialing) return;
    const std::optional<Peer> peer = owner_.peers_.find(address_of(share));
    if (!peer) {
      if (queue.in_flight == 0) dial(share, queue);
      return;
    }
    std::vector<size_t> taken = take(queue);
    if (taken.empty()) return;
    Plan plan;
    for (const size_t index : taken) {
      const QueuedPart& part = parts_[index];
      const auto replicas = extent_map_->replicas_of(part.extent);
      add_in_slot(plan, part.plan, Plan::Side::kSource, record(), part.extent,
                  std::ranges::find(replicas, share, &ExtentMap::Replica::share)->slot);
    }
    const Transfer read =
        peer->read_planned(record().grant(record().shares[share].arc),
                           {into_, std::move(plan), urgent_, {}, options_.checksum, options_.once});
    std::list<ShareRead> started;
    try {
      started.push_back({share, std::move(taken), read});
      when(read, [entry = started.begin()](VersionRead& self, const Status& outcome) {
        self.finish_read(entry, outcome);
      });
    } catch (...) {
      read.cancel();  // Nothing else would wait for it before the fetch ends.
      throw;
    }
    reads_.splice(reads_.end(), started);
    ++queue.in_flight;
  }

  void dial(uint32_t share, ShareQueue& queue) {
    if (std::exchange(queue.dialed, true)) {
      fail_share(share, {Code::kConnection, text(address_of(share), " hung up")});
      return;
    }
    queue.dialing = true;
    when(owner_.peers_.dial(address_of(share)), [share](VersionRead& self, const Status& outcome) {
      self.queues_[share].dialing = false;
      // A dial's ResourceError can also mean that no backend suits this one holder.
      if (is_local_failure(outcome) && outcome.code() != Code::kResource) self.stop(outcome);
      if (!outcome.ok()) self.fail_share(share, outcome);
      self.advance();
    });
  }

  std::vector<size_t> take(ShareQueue& queue) {
    // Reads shrink as the end nears, so that the holders finish together. A read into a GPU may
    // first pin its source, and in steps that overlaps the copying.
    const uint64_t limit =
        !extent_map_->is_redundant()
            ? (options_.progress || into_.on_device() ? kStepBytes : UINT64_MAX)
            : std::clamp(untaken_ / (2 * kReadsPerShare * queues_.size()), 256 * kKiB, kStepBytes);
    std::vector<size_t> taken;
    for (uint64_t size = 0; size < limit && !(queue.own.empty() && queue.others.empty());) {
      const size_t index = queue.own.empty() ? queue.others.back() : queue.own.front();
      queue.own.empty() ? queue.others.pop_back() : queue.own.pop_front();
      if (std::exchange(parts_[index].taken, true)) continue;
      taken.push_back(index);
      size += parts_[index].plan.nbytes();
      untaken_ -= parts_[index].plan.nbytes();
    }
    std::ranges::sort(taken);
    return taken;
  }

  void finish_read(std::list<ShareRead>::iterator read, const Status& outcome) {
    const uint32_t share = read->share;
    const std::vector<size_t> parts = std::move(read->parts);
    reads_.erase(read);
    --queues_[share].in_flight;
    if (is_local_failure(outcome)) {
      stop(outcome);  // No replica would fare better.
    } else if (!outcome.ok()) {
      for (const size_t index : parts) requeue(index);
      fail_share(share, outcome);
    } else if (options_.progress) {
      for (const size_t index : parts) options_.progress->done += parts_[index].plan.nbytes();
    }
    advance();
  }

  void requeue(size_t index) {
    QueuedPart& part = parts_[index];
    part.taken = false;
    untaken_ += part.plan.nbytes();
    for (const ExtentMap::Replica replica : extent_map_->replicas_of(part.extent)) {
      queues_[replica.share].own.push_front(index);
    }
  }

  void fail_share(uint32_t share, const Status& why) {
    if (!failure_.ok() || bouncing_) return;
    Status& lost = queues_[share].lost;
    if (lost.ok()) lost = explain_loss(record(), address_of(share), why);
    if (!lacks_share(why)) unreachable_.insert(record().shares[share].address);
    if (!set_aside_stranded(lost)) {
      if (!lacks_share(why)) owner_.peers_.report_loss(address_of(share), lost);
    } else if (!lacks_share(why) && why.code() != Code::kConnection) {
      stop(lost);  // The share has not moved, so a bounce buffer would fail in the same way.
    }
  }

  /// Moves to `stranded_` the parts that no share is left to give. Returns true if there were any.
  bool set_aside_stranded(const Status& why) {
    const size_t before = stranded_.size();
    const auto can_give = [&](ExtentMap::Replica replica) {
      return queues_[replica.share].lost.ok();
    };
    for (QueuedPart& part : parts_) {
      if (part.taken || std::ranges::any_of(extent_map_->replicas_of(part.extent), can_give))
        continue;
      stranded_.push_back(part);
      part.taken = true;
      untaken_ -= part.plan.nbytes();
      why_stranded_ = why;
    }
    return stranded_.size() > before;
  }

  void read_stranded() {
    std::ranges::sort(stranded_, {}, &ExtentPart::extent);
    const Event read = owner_.bounce_reads_.run([weak = weak_from_this()] {
      const auto self = weak.lock();
      if (!self || self->bounce_claimed_.exchange(true)) return;
      const InterruptScope stoppable = heed_closing(self->stopped_);
      Fetcher& owner = self->owner_;
      read_through_bounce_buffers(owner.peers_, {owner.peers_, owner.directory_, *self->live_},
                                  std::move(self->stranded_), self->into_, self->options_,
                                  self->unreachable_, self->why_stranded_);
    });
    bouncing_ = true;
    const Status watched = attempt([&] {
      when(read, [](VersionRead& self, const Status& outcome) {
        self.end(self.failure_.ok() ? outcome : self.failure_);
      });
    });
    if (watched.ok()) return;
    stopped_ = true;
    static_cast<void>(read.outcome());  // Nothing else would wait for it before the fetch ends.
    end(watched);
  }

  void end_if_idle() {
    if (!alive_ || bouncing_ || !reads_.empty() || (failure_.ok() && untaken_ > 0)) return;
    if (!failure_.ok() || stranded_.empty()) {
      end(failure_);
    } else if (const Status begun = attempt([&] { read_stranded(); }); !begun.ok()) {
      end(begun);
    }
  }

  void end(Status outcome) {
    const auto self = shared_from_this();
    owner_.running_.erase(self);
    into_ = {};  // This precedes the event, so that a waiter may free or resize the tensors.
    if (!outcome.ok()) {
      // If there is no memory to add the version's name, the failure is reported without it.
      static_cast<void>(
          attempt([&] { outcome = outcome.within("cannot read ", record().describe()); }));
    }
    ended_.set(std::move(outcome));
    alive_ = nullptr;
  }

  Fetcher& owner_;
  const std::shared_ptr<Loop> loop_;
  const std::shared_ptr<LiveExtentMap> live_;
  const std::shared_ptr<const ExtentMap> extent_map_;
  const Event ended_;
  Memory into_;
  std::vector<QueuedPart> parts_;
  uint64_t untaken_;
  const bool urgent_;
  const ReadOptions options_;
  std::map<uint32_t, ShareQueue> queues_;
  std::list<ShareRead> reads_;
  Status failure_;

  // Stranded parts are read through bounce buffers. While `bouncing_` is true, the job that does so
  // owns the next three members.
  std::vector<ExtentPart> stranded_;
  std::set<std::string> unreachable_;
  Status why_stranded_;
  bool bouncing_ = false;
  /// The job and `stop` race to set this flag, and the job runs only if it wins.
  std::atomic<bool> bounce_claimed_ = false;
  std::atomic<bool> stopped_ = false;

  /// This keeps the loop running. It is set from the read's start to its end.
  std::shared_ptr<void> alive_;
};

Fetcher::Fetcher(PeerCache& peers, Directory& directory)
    : peers_(peers),
      directory_(directory),
      salt_(random_value<uint32_t>()),
      loop_(std::make_shared<Loop>("towline-fetch")) {}

Transfer Fetcher::fetch(std::shared_ptr<LiveExtentMap> extent_map, const Plan& plan, Memory into,
                        ReadOptions options) {
  if (into.sole_device() != nullptr && !options.checksum && !options.progress) {
    if (const auto pinned = find_pinned_shares(peers_, *extent_map->get(), plan)) {
      std::call_once(has_copiers_,
                     [this] { copiers_ = std::make_unique<std::array<Copier, 2>>(); });
      return copiers_->at(is_urgent_by_default(plan.nbytes()) ? 1 : 0)
          .copy(pinned->plan, pinned->source, into, options.after);
    }
  }
  std::optional<Event> after = gate_for(into, std::move(options.after));
  const auto fetch =
      std::make_shared<VersionRead>(*this, std::move(extent_map), plan, std::move(into), options);
  if (!loop_->post([fetch, gate = std::move(after)] { fetch->start(gate); })) pool_closed().check();
  return {fetch->ended(), fetch};
}

void Fetcher::close() {
  if (loop_->inherited()) return;
  loop_->post([this] {
    closed_ = true;
    // The iterator advances first, because a fetch that stops may leave the set.
    for (auto next = running_.begin(); next != running_.end();) {
      std::shared_ptr(*next++)->stop(pool_closed());
    }
  });
  loop_->stop();
  bounce_reads_.stop();
}

}  // namespace towline::pooling
