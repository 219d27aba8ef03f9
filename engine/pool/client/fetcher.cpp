#include <algorithm>
#include <deque>
#include <list>
#include <utility>

#include <towline/common/random.hpp>
#include <towline/common/steps.hpp>
#include <towline/engine/pool/base/routine.hpp>
#include <towline/engine/pool/client/fetcher.hpp>

namespace towline::pooling {

Status explain_loss(const Record& record, const std::string& holder, const Status& why) {
  if (why.code() != Code::kNotFound && why.code() != Code::kRevoked) return why;
  return {Code::kNotFound,
          text(record.describe(), " is gone from ", holder, ": the node restarted, or the version ",
               "was removed while this reader was out of touch (open the name again)")};
}

class Fetcher::Fetch final : public Transfer::Work, public std::enable_shared_from_this<Fetch> {
 public:
  Fetch(Fetcher& owner, std::shared_ptr<const Spread> spread, const Plan& plan, Memory into,
        const ReadOptions& options)
      : owner_(owner),
        loop_(owner.loop_),
        spread_(std::move(spread)),
        into_(std::move(into)),
        untaken_(plan.nbytes()),
        urgent_(plan.nbytes() <= 4 * kMiB),
        checksum_(options.checksum),
        once_(options.once),
        progress_(options.progress) {
    if (progress_) progress_->total += plan.nbytes();
    for (auto& [extent, part] : plan.split(Plan::Side::kSource, record().extent_size)) {
      const auto replicas = spread_->replicas_of(extent);
      const uint32_t preferred = replicas[(extent + owner.salt_) % replicas.size()].holder;
      for (const Spread::Replica replica : replicas) {
        Feed& feed = feeds_[replica.holder];
        (replica.holder == preferred ? feed.own : feed.others).push_back(wants_.size());
      }
      wants_.push_back({extent, std::move(part)});
    }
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
    for (const Load& load : loads_) load.transfer.request_stop();
    end_if_idle();
  }

 private:
  /// What is to be read of one extent.
  struct Want {
    uint64_t extent;
    Plan plan;
    bool taken = false;
  };

  /// One holder. It takes its own wants from the first on, and then the others' from the last back.
  struct Feed {
    std::deque<size_t> own;
    std::deque<size_t> others;
    int loads = 0;
    bool dialed = false;
    bool dialing = false;
    Status lost;
  };

  struct Load {
    uint32_t holder;
    std::vector<size_t> wants;
    Transfer transfer;
  };

  /// One moves while the next waits behind it, so that no link falls idle.
  static constexpr int kLoadsEach = 2;

  const Record& record() const { return spread_->record(); }
  std::string address_of(uint32_t holder) const {
    return owner_.roster_.resolve(record().holders[holder].address);
  }

  /// Calls `then` on the loop, unless this has ended by then.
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
      when(*gate, [](Fetch& self, const Status& opened) {
        opened.ok() ? self.advance() : self.stop(opened.within("its `after` failed"));
      });
    }
  }

  void advance() {
    const Status status = attempt([&] {
      // In rounds, or the first holder would take two loads of a small read and leave none.
      for (int round = 1; round <= kLoadsEach; ++round) {
        for (auto& [holder, feed] : feeds_) {
          if (failure_.ok() && feed.lost.ok() && feed.loads < round) load(holder, feed);
        }
      }
    });
    status.ok() ? end_if_idle() : stop(status);
  }

  void load(uint32_t holder, Feed& feed) {
    if (untaken_ == 0 || feed.dialing) return;
    const std::optional<Peer> peer = owner_.roster_.find(address_of(holder));
    if (!peer) {
      if (feed.loads == 0) dial(holder, feed);
      return;
    }
    std::vector<size_t> taken = take(feed);
    if (taken.empty()) return;
    Plan plan;
    for (const size_t index : taken) {
      const Want& want = wants_[index];
      const auto replicas = spread_->replicas_of(want.extent);
      spread_->add_in_share(plan, want.plan, Plan::Side::kSource, want.extent,
                            *std::ranges::find(replicas, holder, &Spread::Replica::holder));
    }
    const Transfer read = peer->read_planned(
        record().grant(), {into_, std::move(plan), urgent_, {}, checksum_, once_});
    std::list<Load> started;
    try {
      started.push_back({holder, std::move(taken), read});
      when(read, [load = started.begin()](Fetch& self, const Status& outcome) {
        self.unload(load, outcome);
      });
    } catch (...) {
      read.cancel();  // Nothing else would wait for it before the fetch ends.
      throw;
    }
    loads_.splice(loads_.end(), started);
    ++feed.loads;
  }

  void dial(uint32_t holder, Feed& feed) {
    if (std::exchange(feed.dialed, true)) {
      lose(holder, {Code::kConnection, text(address_of(holder), " hung up")});
      return;
    }
    feed.dialing = true;
    when(owner_.roster_.dial(address_of(holder)), [holder](Fetch& self, const Status& outcome) {
      self.feeds_[holder].dialing = false;
      // A dial's ResourceError can also mean that no backend suits this one holder.
      if (is_local_failure(outcome) && outcome.code() != Code::kResource) self.stop(outcome);
      if (!outcome.ok()) self.lose(holder, outcome);
      self.advance();
    });
  }

  std::vector<size_t> take(Feed& feed) {
    // Loads shrink as the end nears, so that the holders finish together.
    const uint64_t limit =
        record().info.replicas == 1
            ? (progress_ ? kStepBytes : UINT64_MAX)
            : std::clamp(untaken_ / (2 * kLoadsEach * feeds_.size()), 256 * kKiB, kStepBytes);
    std::vector<size_t> taken;
    for (uint64_t size = 0; size < limit && !(feed.own.empty() && feed.others.empty());) {
      const size_t index = feed.own.empty() ? feed.others.back() : feed.own.front();
      feed.own.empty() ? feed.others.pop_back() : feed.own.pop_front();
      if (std::exchange(wants_[index].taken, true)) continue;
      taken.push_back(index);
      size += wants_[index].plan.nbytes();
      untaken_ -= wants_[index].plan.nbytes();
    }
    std::ranges::sort(taken);
    return taken;
  }

  void unload(std::list<Load>::iterator load, const Status& outcome) {
    const uint32_t holder = load->holder;
    const std::vector<size_t> wants = std::move(load->wants);
    loads_.erase(load);
    --feeds_[holder].loads;
    if (is_local_failure(outcome)) {
      stop(outcome);  // No replica would fare better.
    } else if (!outcome.ok()) {
      for (const size_t index : wants) put_back(index);
      lose(holder, outcome);
    } else if (progress_) {
      for (const size_t index : wants) progress_->done += wants_[index].plan.nbytes();
    }
    advance();
  }

  void put_back(size_t index) {
    Want& want = wants_[index];
    want.taken = false;
    untaken_ += want.plan.nbytes();
    for (const Spread::Replica replica : spread_->replicas_of(want.extent)) {
      feeds_[replica.holder].own.push_front(index);
    }
  }

  void lose(uint32_t holder, const Status& why) {
    if (!failure_.ok()) return;
    Status& lost = feeds_[holder].lost;
    if (lost.ok()) lost = explain_loss(record(), address_of(holder), why);
    const auto is_stranded = [&](const Want& want) {
      return !want.taken &&
             std::ranges::none_of(spread_->replicas_of(want.extent),
                                  [&](auto replica) { return feeds_[replica.holder].lost.ok(); });
    };
    if (std::ranges::any_of(wants_, is_stranded)) {
      stop(lost);
    } else {
      owner_.roster_.report_loss(address_of(holder), lost);
    }
  }

  void end_if_idle() {
    if (!alive_ || !loads_.empty() || (failure_.ok() && untaken_ > 0)) return;
    end(failure_);
  }

  void end(Status outcome) {
    const auto self = shared_from_this();
    owner_.running_.erase(self);
    into_ = {};  // Before the event, so that whoever waits may free or resize the tensors.
    if (!outcome.ok()) {
      // Without memory for the version's name, the failure goes without it.
      static_cast<void>(
          attempt([&] { outcome = outcome.within("cannot read ", record().describe()); }));
    }
    ended_.set(std::move(outcome));
    alive_ = nullptr;
  }

  Fetcher& owner_;
  const std::shared_ptr<Loop> loop_;
  const std::shared_ptr<const Spread> spread_;
  const Event ended_;
  Memory into_;
  std::vector<Want> wants_;
  uint64_t untaken_;
  const bool urgent_;
  const bool checksum_;
  const bool once_;
  const std::shared_ptr<Progress> progress_;
  std::map<uint32_t, Feed> feeds_;
  std::list<Load> loads_;
  Status failure_;
  /// From its start to its end.
  std::shared_ptr<void> alive_;
};

Fetcher::Fetcher(Roster& roster)
    : roster_(roster),
      salt_(random_value<uint32_t>()),
      loop_(std::make_shared<Loop>("towline-fetch")) {}

Transfer Fetcher::fetch(std::shared_ptr<const Spread> spread, const Plan& plan, Memory into,
                        ReadOptions options) {
  std::optional<Event> after = gate_for(into, std::move(options.after));
  const auto fetch =
      std::make_shared<Fetch>(*this, std::move(spread), plan, std::move(into), options);
  if (!loop_->post([fetch, gate = std::move(after)] { fetch->start(gate); })) pool_closed().check();
  return {fetch->ended(), fetch};
}

void Fetcher::close() {
  if (loop_->inherited()) return;
  loop_->post([this] {
    closed_ = true;
    // A fetch that stops may leave the set.
    for (auto next = running_.begin(); next != running_.end();) {
      std::shared_ptr(*next++)->stop(pool_closed());
    }
  });
  loop_->stop();
}

}  // namespace towline::pooling
