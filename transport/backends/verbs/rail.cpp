#include <algorithm>
#include <utility>

#include <towline/transport/backends/verbs/rail.hpp>

namespace towline::verbs {
namespace {

constexpr uint64_t kLargestMtu = 4 * kKiB;
// A rail is slow after an eighth of `rail_timeout` without a completion. That time is counted in
// two ticks, so a thread that was itself held up sees the completions that came meanwhile.
constexpr int kTicksInTimeout = 16;
constexpr int kTicksUntilSlow = 2;

}  // namespace

Rail::Rail(VerbsResources& resources, std::shared_ptr<Backlog> backlog,
           std::weak_ptr<RailObserver> observer, size_t index, PortPair ports)
    : resources_(resources),
      port_(resources.posting.port(ports.local)),
      backlog_(std::move(backlog)),
      observer_(std::move(observer)),
      index_(index),
      ports_(ports),
      // The NIC gives up on an unanswered request. This watch is for a NIC that reports nothing.
      stalls_(port_.loop, std::max(resources.options.rail_timeout, resources.options.peer_timeout)),
      slowness_timer_(port_.loop) {}

template <class Step>
void Rail::on_posting_thread(Step step) {
  port_.loop.post([self = shared_from_this(), step = std::move(step)]() mutable { step(); });
}

void Rail::attach(QueuePairs pairs, std::shared_ptr<const PortState> port) {
  on_posting_thread([this, pairs = std::move(pairs), port = std::move(port)]() mutable {
    if (closed_) return;
    dialed_from_ = std::move(port);
    probes_out_ = pairs.size();
    has_carried_ = false;
    note_progress();
    const Status status = attempt([&] {
      for (auto& pair : pairs) {
        const bool is_urgent = queues_.empty();
        queues_.emplace_back(std::make_shared<SendQueue>(*this, std::move(pair), is_urgent))
            ->probe();
      }
    });
    status.ok() ? stalls_.watch(shared_from_this()) : fail(status);
  });
  check_port();
}

void Rail::probe_returned() {
  if (--probes_out_ > 0) return;
  if (const auto observer = observer_.lock()) observer->rail_came_up(index_);
}

void Rail::pump() {
  if (!dialed_from_ || probes_out_ > 0) return;
  const Status status = attempt([&] {
    while (queues_[0]->post_slice()) {
    }
    // The bulk queues take one slice each in turn, so that even a short job uses them all.
    const size_t bulk = queues_.size() - 1;
    for (size_t idle = 0; idle < bulk; turn_ = (turn_ + 1) % bulk) {
      idle = queues_[1 + turn_ % bulk]->post_slice() ? 0 : idle + 1;
    }
    if (busy()) watch_for_slowness();
  });
  if (!status.ok()) {
    fail(status);
  } else if (busy()) {
    stalls_.watch(shared_from_this());
  }
}

bool Rail::busy() const { return std::ranges::any_of(queues_, &SendQueue::busy); }

void Rail::watch_for_slowness() {
  if (is_timing_) return;
  slowness_timer_.start(resources_.options.rail_timeout / kTicksInTimeout,
                        [self = shared_from_this()] {
                          self->is_timing_ = false;
                          if (!self->busy()) return;
                          const auto observer = self->observer_.lock();
                          if (++self->quiet_ticks_ > kTicksUntilSlow && observer) {
                            observer->rail_is_slow(self->index_);
                          }
                          self->watch_for_slowness();
                        });
  is_timing_ = true;
}

void Rail::note_progress() {
  stalls_.progress();
  quiet_ticks_ = 0;
}

void Rail::land(Slice slice) {
  has_carried_ |= slice.bytes > kLargestMtu;
  bytes_.store(bytes() + slice.bytes, std::memory_order_relaxed);
  report_counts();
  backlog_->land(std::move(slice));
}

void Rail::report_counts() {
  const auto [work_requests, doorbells, completions] = std::exchange(unreported_, {});
  Counters& counters = resources_.counters;
  if (doorbells > 0) {
    counters.work_requests += work_requests;
    counters.doorbells += doorbells;
  }
  counters.completions += completions;
}

void Rail::check_port() {
  on_posting_thread([this] {
    const auto now = port_.device.state();
    if (!dialed_from_ || now->has_address_of(*dialed_from_)) return;
    const Status said = attempt([&] {
      fail_rdma(Code::kConnection, now->works() ? "the port's address has changed" : now->problem);
    });
    if (!said.ok()) fail(said);
  });
}

void Rail::fail_rdma(Code code, std::string_view cause) {
  fail({code, text("RDMA failed on ", dialed_from_->describe(), ": ", cause)});
}

void Rail::fail(const Status& why) {
  if (!dialed_from_) return;
  shut();
  if (const auto observer = observer_.lock()) observer->rail_failed(index_, why, has_carried_);
}

void Rail::shut() {
  for (const auto& queue : std::exchange(queues_, {})) queue->shut(stranded_);
  dialed_from_ = nullptr;
  report_counts();
}

void Rail::put_back(const Status& why, Task then) {
  on_posting_thread([this, why, then = std::move(then)] {
    for (Slice& slice : std::exchange(stranded_, {})) backlog_->put_back(std::move(slice), why);
    then();
  });
}

void Rail::close() {
  on_posting_thread([this] {
    closed_ = true;
    shut();
    stalls_.cancel();
    slowness_timer_.cancel();
    for (Slice& slice : std::exchange(stranded_, {})) backlog_->drop(std::move(slice));
  });
}

}  // namespace towline::verbs
