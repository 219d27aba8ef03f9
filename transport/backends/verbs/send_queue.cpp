#include <algorithm>
#include <cstring>
#include <utility>

#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/verbs/rail_link.hpp>
#include <towline/transport/backends/verbs/send_queue.hpp>

namespace towline::verbs {
namespace {

// The window is the bytes that one queue may have in flight. Several slices fill it, so the NIC has
// work while the thread wakes for a completion. It shrinks on a rail that drains slowly, whose last
// slices would otherwise hold up the whole job. It is also the most that a cancel waits for.
constexpr uint64_t kLeastWindow = 2 * Backlog::kSliceBytes;
constexpr uint64_t kMostWindow = 8 * Backlog::kSliceBytes;
constexpr auto kLongestDrain = std::chrono::milliseconds(2);
constexpr uint64_t kLargestMtu = 4 * kKiB;

ibv_sge segment(const std::byte* data, uint64_t size, uint32_t key) {
  return {reinterpret_cast<uintptr_t>(data), static_cast<uint32_t>(size), key};
}

}  // namespace

SendQueue::SendQueue(VerbsResources& resources, std::unique_ptr<QueuePair> pair, RailLink& link,
                     SendQueueSetup setup)
    : link_(link),
      counters_(resources.counters),
      setup_(setup),
      ring_(resources.bounce_pools[setup.rail]),
      pair_(std::move(pair)),
      completion_watch_(resources.loop, pair_->completion_descriptor()),
      stalls_(resources.loop, resources.options.peer_timeout),
      window_(kLeastWindow),
      max_message_(pair_->device().max_message()) {}

void SendQueue::probe() {
  if (!pair_) return;
  Chain chain{ChainEnd::kProbe};
  add_request(chain, IBV_WR_RDMA_READ, {}, {});
  requests_[0].num_sge = 0;  // With no bytes, it needs no key.
  const Status status = post(chain);
  status.ok() ? pump() : fail(status);
}

void SendQueue::pump() {
  if (!pair_) return;
  Status status;
  const Status thrown = attempt([&] {
    if (busy()) status = reap();
    if (status.ok() && pair_) status = post_chains();
  });
  if (!thrown.ok()) status = thrown;
  if (!status.ok()) {
    fail(status);
  } else if (pair_ && busy()) {
    stalls_.watch(shared_from_this());
    completion_watch_.when_readable([self = shared_from_this()] { self->pump(); });
  }
}

Status SendQueue::reap() {
  size_t completed = 0;
  Status status = pair_->rearm();
  if (status.ok()) status = pair_->poll(completed);
  // A queue pair completes in order, so each completion is the oldest chain's.
  for (; completed > 0 && pair_; --completed) {
    const Chain chain = posted_.front();
    posted_.pop_front();
    retire(chain);
  }
  return status;
}

void SendQueue::retire(const Chain& chain) {
  stalls_.progress();
  requests_out_ -= chain.requests;
  if (chain.ends == ChainEnd::kProbe) {
    link_.probe_returned(setup_.rail);
    return;
  }
  ++counters_.completions;
  for (size_t count = 0; count < chain.bounced; ++count) {
    const auto [bytes, destination] = bounced_.front();
    bounced_.pop_front();
    if (destination != nullptr) std::memcpy(destination, bytes.data(), bytes.size());
    ring_.free(bytes.size());
  }
  if (chain.ends != ChainEnd::kSlice) return;
  Slice slice = std::move(slices_.front());
  slices_.pop_front();
  in_flight_.remove(slice);
  has_carried_ |= slice.bytes > kLargestMtu;
  const bool quick = Clock::now() - chain.posted_at < kLongestDrain;
  window_ =
      std::clamp(quick ? window_ + slice.bytes : window_ - slice.bytes, kLeastWindow, kMostWindow);
  link_.backlog().land(std::move(slice));
}

Status SendQueue::take_slice() {
  const Rails rail = Rails{1} << setup_.rail;
  while (!posting_ && in_flight_.bytes() < window_ && (link_.alive() & rail) != 0) {
    std::optional<Slice> slice = link_.backlog().take(
        {setup_.urgent_only, in_flight_.has_bulk(), kChainPieces, rail, link_.alive()});
    if (!slice) break;
    Status usable = attempt([&] {
      const Batch& batch = slice->job->batch();
      auto& local = std::any_cast<const RegistrationsByRail&>(batch.hold)->at(setup_.rail);
      const RegisteredMemory& registered =
          local ? *local : local.emplace(register_local(batch, pair_->device().registrations()));
      const auto& remote = std::any_cast<const KeysByPort&>(slice->job->lease()->keys);
      const auto* keys = setup_.target_port < remote.size() ? &remote[setup_.target_port] : nullptr;
      if (keys == nullptr || !*keys) throw ConnectionError("the peer's port has broken down");
      posting_.emplace(SegmentCursor(*slice), batch.reads(), &registered, &**keys);
    });
    const bool rail_is_at_fault = usable.code() == Code::kConnection;
    if (!usable.ok() && !rail_is_at_fault) {
      link_.backlog().drop(std::move(*slice), usable);
      continue;
    }
    in_flight_.add(*slice);
    slices_.push_back(std::move(*slice));
    if (rail_is_at_fault) return usable;
  }
  return {};
}

Status SendQueue::post_chains() {
  const size_t longest = std::min(kChainPieces + 1, pair_->depth());
  while (requests_out_ + longest <= pair_->depth()) {
    Status status = take_slice();
    if (!posting_) return status;
    SliceBeingPosted& posting = *posting_;
    Chain chain;
    // Growing the ring can fail. Without it no write can be flushed, so that ends the link.
    status = attempt([&] {
      while (!posting.cursor.done()) {
        if (chain.requests + 1 == longest || !add_piece(posting, chain)) return;
      }
      if (add_flush(posting, chain)) chain.ends = ChainEnd::kSlice;
    });
    if (!status.ok()) return status;
    if (chain.requests == 0) break;  // The ring is full until a chain completes.
    if (chain.ends == ChainEnd::kSlice) posting_.reset();
    counters_.work_requests += chain.requests;
    ++counters_.doorbells;
    status = post(chain);
    if (!status.ok()) return status;
  }
  return {};
}

bool SendQueue::locate(SliceBeingPosted& posting) {
  const auto address = reinterpret_cast<uintptr_t>(posting.cursor.step().local.data());
  const Span& span = posting.cursor.span();
  if (is_bounced(span)) return false;
  const Registration& part = *posting.local->find(address);
  const uint64_t start = std::max(span.region().start, part.region.start);
  const uint64_t end = std::min(span.region().end(), part.region.end());
  posting.local_window = {posting.cursor.offsets().local - (address - start),
                          {start, end - start, memory_region(part).lkey}};
  return true;
}

inline bool SendQueue::add_piece(SliceBeingPosted& posting, Chain& chain) {
  const auto [local, remote, most] = posting.cursor.offsets();
  if (!posting.remote_window.holds(remote)) posting.remote_window = posting.remote->around(remote);
  KeyWindow remote_window = posting.remote_window.from(remote);
  remote_window.size = std::min(remote_window.size, max_message_);
  if (!posting.local_window.holds(local) && !locate(posting))
    return add_bounced(posting, chain, remote_window);
  const KeyWindow local_window = posting.local_window.from(local);
  const auto size =
      static_cast<uint32_t>(std::min(most, std::min(local_window.size, remote_window.size)));
  add_data(posting, chain, {local_window.address, size, static_cast<uint32_t>(local_window.key)},
           remote_window);
  return true;
}

bool SendQueue::add_bounced(SliceBeingPosted& posting, Chain& chain, KeyWindow remote) {
  const std::span local = posting.cursor.step().local;
  const auto [bytes, key] = ring_.take(std::min(local.size(), remote.size));
  if (bytes.empty()) return false;
  if (!posting.reads) std::memcpy(bytes.data(), local.data(), bytes.size());
  bounced_.push_back({bytes, posting.reads ? local.data() : nullptr});
  ++chain.bounced;
  add_data(posting, chain, segment(bytes.data(), bytes.size(), key), remote);
  return true;
}

inline void SendQueue::add_data(SliceBeingPosted& posting, Chain& chain, ibv_sge local,
                                KeyWindow remote) {
  add_request(chain, posting.reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, local, remote);
  posting.cursor.advance(local.length);
  if (!posting.reads) posting.unflushed = remote;
}

// A write's completion says that the peer's NIC has the bytes, and not that they have crossed its
// bus. A read cannot overtake them there. So once a read has returned, no notice or release that is
// sent over TCP can overtake them either.
bool SendQueue::add_flush(SliceBeingPosted& posting, Chain& chain) {
  if (!posting.unflushed) return true;
  const KeyWindow written = *posting.unflushed;
  const auto [bytes, key] = ring_.take(1);
  if (bytes.empty()) return false;
  bounced_.push_back({bytes, nullptr});
  ++chain.bounced;
  add_request(chain, IBV_WR_RDMA_READ, segment(bytes.data(), 1, key), written);
  return true;
}

inline void SendQueue::add_request(Chain& chain, ibv_wr_opcode opcode, ibv_sge local,
                                   KeyWindow remote) {
  const size_t index = chain.requests++;
  segments_[index] = local;
  ibv_send_wr& request = requests_[index];
  request.next = requests_.data() + index + 1;
  request.sg_list = &segments_[index];
  request.num_sge = 1;
  request.opcode = opcode;
  request.send_flags = 0;
  request.wr.rdma.remote_addr = remote.address;
  request.wr.rdma.rkey = static_cast<uint32_t>(remote.key);
}

Status SendQueue::post(Chain chain) {
  ibv_send_wr& last = requests_[chain.requests - 1];
  last.next = nullptr;
  last.send_flags = IBV_SEND_SIGNALED;
  chain.posted_at = Clock::now();
  requests_out_ += chain.requests;
  posted_.push_back(chain);
  return pair_->post(requests_.data());
}

void SendQueue::fail(const Status& why) {
  if (pair_) link_.queue_failed(setup_.rail, why);
}

void SendQueue::shut(std::pmr::vector<Slice>& unfinished) {
  completion_watch_.close();
  stalls_.cancel();
  pair_.reset();
  ring_.clear();
  posting_.reset();
  posted_.clear();
  std::ranges::move(slices_, std::back_inserter(unfinished));
  slices_.clear();
}

}  // namespace towline::verbs
