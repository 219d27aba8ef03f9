#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <utility>

#include <towline/transport/backends/verbs/completions.hpp>

namespace towline::verbs {
namespace {

// Providers round a queue up to a power of two that exceeds its size.
constexpr int kQueueEntries = 8191;

std::shared_ptr<ibv_comp_channel> make_channel(const VerbsDevice& device) {
  VerbsHandle<ibv_comp_channel> channel(ibv().create_comp_channel(device.context()));
  if (!channel) device.fail("make a completion channel", errno);
  return channel;
}

}  // namespace

struct Completions::SharedQueue {
  /// The channel must outlive its queues.
  std::shared_ptr<ibv_comp_channel> channel;
  VerbsHandle<ibv_cq> handle;
  /// The number of further queue pairs that it has room for.
  std::atomic<size_t> room = 0;
};

Completions::Completions(VerbsDevice& device, size_t port_index, Loop& loop)
    : device_(device),
      vector_(static_cast<int>(port_index) % std::max(device.context()->num_comp_vectors, 1)),
      channel_(make_channel(device)),
      watch_(loop, device.duplicate(channel_->fd)) {}

std::shared_ptr<ibv_cq> Completions::reserve_room() {
  const std::scoped_lock lock(mutex_);
  auto found = std::ranges::find_if(queues_, [](const auto& queue) { return queue->room > 0; });
  if (found == queues_.end()) {
    const auto made = std::make_shared<SharedQueue>();
    const int entries = std::min(kQueueEntries, device_.limits().max_cqe);
    made->channel = channel_;
    made->handle.reset(
        ibv().create_cq(device_.context(), entries, nullptr, channel_.get(), vector_));
    if (!made->handle) device_.fail("make a completion queue", errno);
    if (const int reason = ibv_req_notify_cq(made->handle.get(), 0)) {
      device_.fail("arm a completion queue", reason);
    }
    // The extra entry is for a new pair's probe, which can come while a dead pair's entries remain.
    made->room = entries / (device_.queue_depth() + 1);
    found = queues_.insert(queues_.end(), made);
  }
  --(*found)->room;
  return {(*found)->handle.get(), [queue = *found](ibv_cq* /*handle*/) { ++queue->room; }};
}

uint64_t Completions::add(std::shared_ptr<CompletionSink> sink) {
  due_.reserve(2 * std::bit_ceil(sinks_.size() + 1));
  watch_.when_readable([this] { on_readable(); });
  sinks_[++last_id_].sink = std::move(sink);
  return last_id_;
}

void Completions::on_readable() {
  // One event is taken in each turn. If there are more, the descriptor is still readable.
  watch_.when_readable([this] { on_readable(); });
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  if (ibv().get_cq_event(channel_.get(), &queue, &context) != 0) return;
  // An event left unacknowledged would hang the queue's destruction.
  ibv().ack_cq_events(queue, 1);
  // If the device has broken down, these calls fail, and each rail then finds that it has stalled.
  ibv_req_notify_cq(queue, 0);
  drain(queue);
  for (const uint64_t id : due_) {
    const auto found = sinks_.find(id);
    if (found == sinks_.end()) continue;
    found->second.is_due = false;
    std::shared_ptr(found->second.sink)->resume();
  }
  due_.clear();
}

void Completions::drain(ibv_cq* queue) {
  std::array<ibv_wc, 32> polled;
  for (int count = polled.size(); count == std::ssize(polled);) {
    count = ibv_poll_cq(queue, polled.size(), polled.data());
    for (const ibv_wc& completion : std::span(polled.data(), std::max(count, 0))) {
      const auto found = sinks_.find(completion.wr_id);
      if (found == sinks_.end()) continue;
      if (!std::exchange(found->second.is_due, true)) due_.push_back(completion.wr_id);
      std::shared_ptr(found->second.sink)->complete(completion);
    }
  }
}

}  // namespace towline::verbs
