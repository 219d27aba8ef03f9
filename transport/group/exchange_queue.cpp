#include <condition_variable>

#include <towline/transport/group/exchange_queue.hpp>

namespace towline {
namespace {

// This many keep a GPU busy, and bound the memory of the halos that wait for it.
constexpr size_t kMostPending = 32;
constexpr auto kWatchPeriod = std::chrono::milliseconds(50);

/// Returns the bytes of a lone contiguous tensor on `device`, which NCCL can take where they lie.
std::optional<Memory> plain_bytes(const TensorSet& tensors, const Device& device) {
  const std::vector<Layout::Entry>& entries = tensors.layout().entries();
  if (entries.size() != 1 || !entries[0].view.is_contiguous() ||
      tensors.memory().spans().size() != 1 || tensors.memory().sole_device() != &device) {
    return std::nullopt;
  }
  const Span& span = tensors.memory().spans()[0];
  const Region region = entries[0].view.region();
  return Memory({Span{span.data + region.start, region.size, span.owner}});
}

}  // namespace

ExchangeQueue::ExchangeQueue(Mesh& mesh, const std::vector<int>& members, std::string step,
                             std::shared_ptr<nccl::Communicator> communicator)
    : mesh_(mesh),
      members_(members),
      step_(std::move(step)),
      communicator_(std::move(communicator)),
      watchdog_([this](const std::stop_token& stop) { watch(stop); }) {
  mesh_.exchange_queue = this;
}

ExchangeQueue::~ExchangeQueue() {
  mesh_.exchange_queue = nullptr;
  watchdog_ = {};
  // No kernel may be left with the tensors that are about to be dropped.
  if (!pending_.empty()) communicator_->abort();
}

void ExchangeQueue::add(const std::vector<int>& ranks, const std::map<int, TensorSet>& send,
                        const std::map<int, TensorSet>& receive) {
  wait(kMostPending - 1);
  Device& device = communicator_->device();
  const Location scratch = Location::scratch(&device);
  QueuedExchange queued;
  std::vector<std::pair<TensorSet, TensorSet>> unpacked;
  const auto buffers_of = [&](const std::map<int, TensorSet>& by_rank, bool receives) {
    std::vector<nccl::Communicator::RankBuffer> buffers;
    for (const auto& [rank, given] : by_rank) {
      if (given.layout().entries().size() != 1 || ranks[rank] == mesh_.rank()) {
        throw InvalidArgumentError("a queued exchange has one tensor for each other rank");
      }
      const auto& [name, view] = given.layout().entries()[0];
      if (view.numel() == 0) continue;
      TensorSet& used = queued.tensors.emplace_back(given);
      if (!plain_bytes(used, device)) {
        used = TensorSet::allocate(Layout({{name, View::contiguous(view.dtype, view.shape)}}),
                                   scratch);
        receives ? void(unpacked.emplace_back(used, given)) : given.copy_to(used);
      }
      buffers.push_back({ranks[rank], plain_bytes(used, device).value_or(Memory())});
    }
    return buffers;
  };
  const auto sends = buffers_of(send, false);
  const auto receives = buffers_of(receive, true);
  if (queued.tensors.empty()) return;
  {
    const std::scoped_lock lock(mutex_);
    pending_.push_back(std::move(queued));
  }
  auto done = communicator_->launch_exchange(sends, receives, [this] { check_failure(); });
  {
    const std::scoped_lock lock(mutex_);
    pending_.back().done = std::move(done);
  }
  if (!unpacked.empty()) wait();
  for (const auto& [packed, place] : unpacked) packed.copy_to(place);
}

void ExchangeQueue::wait(size_t most) {
  communicator_->wait_until([&] { return reap() <= most; }, [this] { check_failure(); });
  // An abort ends the kernels too, with nothing received.
  check_failure();
}

size_t ExchangeQueue::reap() {
  std::deque<QueuedExchange> ended;
  const std::scoped_lock lock(mutex_);
  while (!pending_.empty() && pending_.front().done && pending_.front().done->reached()) {
    ended.push_back(std::move(pending_.front()));
    pending_.pop_front();
  }
  return pending_.size();
}

bool ExchangeQueue::is_overdue() {
  const std::scoped_lock lock(mutex_);
  const auto oldest = std::ranges::find_if(
      pending_, [](const QueuedExchange& each) { return !each.done || !each.done->reached(); });
  if (oldest == pending_.end()) return timed_out_;
  if (oldest->oldest_since == Clock::time_point()) oldest->oldest_since = Clock::now();
  timed_out_ |= Clock::now() - oldest->oldest_since > mesh_.timeout();
  return timed_out_;
}

void ExchangeQueue::check_failure() {
  mesh_.check_failure(members_, step_);
  if (is_overdue()) {
    throw TimeoutError("NCCL did not finish within ", format_duration(mesh_.timeout()));
  }
}

void ExchangeQueue::watch(const std::stop_token& stop) {
  std::mutex idle;
  std::condition_variable_any stopped;
  std::unique_lock lock(idle);
  while (!stopped.wait_for(lock, stop, kWatchPeriod, [&] { return stop.stop_requested(); })) {
    bool has_failed = true;
    static_cast<void>(
        attempt([&] { has_failed = mesh_.has_failed(members_, step_) || is_overdue(); }));
    if (!has_failed) continue;
    communicator_->abort();
    return;
  }
}

}  // namespace towline
