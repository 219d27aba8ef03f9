#include <algorithm>
#include <cstring>
#include <utility>

#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backend/stretches.hpp>
#include <towline/transport/backends/verbs/rail.hpp>

namespace towline::verbs {
namespace {

// The window is the bytes that one queue may have in flight. Several slices fill it, so the NIC has
// work while the thread wakes for a completion. It shrinks on a rail that drains slowly, whose last
// slices would otherwise hold up the whole job. It is also the most that a cancel waits for.
constexpr uint64_t kLeastWindow = 2 * Backlog::kSliceBytes;
constexpr uint64_t kMostWindow = 8 * Backlog::kSliceBytes;
constexpr auto kLongestDrain = std::chrono::milliseconds(2);
// A slice is several chains long, so that the posting threads seldom meet at the backlog's lock.
constexpr size_t kSlicePieces = size_t{4} * kStretchPieces;

ibv_sge segment(const std::byte* data, uint64_t size, uint32_t key) {
  return {reinterpret_cast<uintptr_t>(data), static_cast<uint32_t>(size), key};
}

}  // namespace

SendQueue::SendQueue(Rail& rail, std::unique_ptr<QueuePair> pair, bool urgent_only)
    : rail_(rail),
      port_(rail.port_),
      urgent_only_(urgent_only),
      ring_(port_.bounce_pool),
      pair_(std::move(pair)),
      window_(kLeastWindow) {}

void SendQueue::probe() {
  id_ = port_.completions.add(shared_from_this());
  port_.chain.begin(id_);
  // With no bytes, the read needs no key.
  port_.chain.add_request(IBV_WR_RDMA_READ, {}, {}).num_sge = 0;
  post({ChainEnd::kProbe});
}

void SendQueue::complete(const ibv_wc& completion) {
  const Status status = attempt([&] {
    if (completion.status == IBV_WC_SUCCESS) {
      // A queue pair completes in order, so this is the oldest chain's completion.
      const Chain chain = posted_.front();
      posted_.pop_front();
      retire(chain);
      return;
    }
    const bool unanswered = completion.status == IBV_WC_RETRY_EXC_ERR;
    rail_.fail_rdma(completion.status == IBV_WC_REM_ACCESS_ERR ? Code::kAccess : Code::kConnection,
                    text(ibv().wc_status_str(completion.status),
                         unanswered ? " (the peer is gone, or the fabric does not reach it)" : ""));
  });
  if (!status.ok() && pair_) rail_.fail(status);
}

void SendQueue::resume() { rail_.pump(); }

void SendQueue::retire(const Chain& chain) {
  rail_.note_progress();
  requests_out_ -= chain.requests;
  if (chain.ends == ChainEnd::kProbe) {
    rail_.probe_returned();
    return;
  }
  ++rail_.unreported_.completions;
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
  const bool quick = Clock::now() - chain.posted_at < kLongestDrain;
  window_ = std::clamp(quick ? window_ + slice.bytes : window_ - std::min(window_, slice.bytes),
                       kLeastWindow, kMostWindow);
  rail_.land(std::move(slice));
}

SendQueue::SliceBeingPosted SendQueue::find_keys(const Slice& slice) const {
  const Batch& batch = slice.job->batch();
  BatchKeys& ours = *std::any_cast<const std::shared_ptr<BatchKeys>&>(batch.hold);
  const auto& theirs = std::any_cast<const GrantKeys&>(slice.job->lease()->keys).ports;
  const size_t remote_port = rail_.ports().remote;
  const bool has_keys = remote_port < theirs.size() && theirs[remote_port];
  if (batch.needs_nic() && (!has_keys || ours.zones[0].costs[port_.index] == kUnreachable)) {
    slice.job->note_no_nic();
    throw ResourceError("no NIC that is up can reach the GPU");
  }
  if (!has_keys) {
    throw ResourceError("the grant is not registered on any of the peer's ports that are up");
  }
  std::optional<RegisteredMemory>& local = ours.ports[port_.index];
  if (!local) {
    const Status registered =
        attempt([&] { local = register_local(batch, port_.device.registrations()); });
    // The pinned ring can take over from a port that turns out not to reach the GPU.
    if (registered.code() == Code::kResource && batch.local.on_device()) slice.job->note_no_nic();
    registered.check();
  }
  // NOLINTBEGIN(bugprone-unchecked-optional-access): both were checked above.
  return {SegmentCursor(slice), batch.reads() ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, &*local,
          &*theirs[remote_port]};
  // NOLINTEND(bugprone-unchecked-optional-access)
}

void SendQueue::take_slice() {
  while (!posting_ && in_flight_.bytes() < window_) {
    std::optional<Slice> slice =
        rail_.backlog_->take({urgent_only_, in_flight_.has_bulk(), kSlicePieces, rail_.index_,
                              std::min(window_ / 2, window_ - in_flight_.bytes())});
    if (!slice) return;
    const Status usable = attempt([&] { posting_.emplace(find_keys(*slice)); });
    if (!usable.ok() && usable.code() != Code::kConnection) {
      rail_.backlog_->drop(std::move(*slice), usable);
      continue;
    }
    in_flight_.add(*slice);
    slices_.push_back(std::move(*slice));
    usable.check();
  }
}

bool SendQueue::post_slice() {
  const size_t depth = port_.device.queue_depth();
  const size_t longest = std::min(WorkChain::kMaxRequests, depth);
  while (requests_out_ + longest <= depth) {
    take_slice();
    if (!posting_) break;
    auto& posting = *posting_;
    Chain chain;
    port_.chain.begin(id_);
    // Growing the ring can fail. Without it no write can be flushed, so that ends the link.
    if (add_pieces(posting, chain, longest - 1) && add_flush(posting, chain)) {
      chain.ends = ChainEnd::kSlice;
      posting_.reset();
    }
    if (port_.chain.size() == 0) break;  // The ring is full until a chain completes.
    rail_.unreported_.work_requests += port_.chain.size();
    ++rail_.unreported_.doorbells;
    post(chain);
    if (chain.ends == ChainEnd::kSlice) return true;
  }
  return false;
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

bool SendQueue::add_pieces(SliceBeingPosted& posting, Chain& chain, size_t most) {
  WorkChain& requests = port_.chain;
  while (!posting.cursor.done()) {
    if (requests.size() == most) return false;
    const auto [local, remote, left] = posting.cursor.offsets();
    if (!posting.remote_window.holds(remote))
      posting.remote_window = posting.remote->around(remote);
    if (!posting.local_window.holds(local) && !locate(posting)) {
      if (!add_bounced(posting, chain)) return false;
      continue;
    }
    const KeyWindow here = posting.local_window.from(local);
    const KeyWindow there = posting.remote_window.from(remote);
    const auto size = static_cast<uint32_t>(
        std::min(std::min(left, requests.max_message()), std::min(here.size, there.size)));
    requests.add_piece(posting.opcode, {here.address, size, static_cast<uint32_t>(here.key)},
                       there);
    posting.reached = there;
    posting.cursor.advance(size);
  }
  return true;
}

bool SendQueue::add_bounced(SliceBeingPosted& posting, Chain& chain) {
  const auto [local, remote] = posting.cursor.step();
  const KeyWindow there = posting.remote_window.from(remote);
  const auto [bytes, key] =
      ring_.take(std::min({local.size(), there.size, port_.chain.max_message()}));
  if (bytes.empty()) return false;
  const bool reads = posting.opcode == IBV_WR_RDMA_READ;
  if (!reads) std::memcpy(bytes.data(), local.data(), bytes.size());
  bounced_.push_back({bytes, reads ? local.data() : nullptr});
  ++chain.bounced;
  port_.chain.add_piece(posting.opcode, segment(bytes.data(), bytes.size(), key), there);
  posting.reached = there;
  posting.cursor.advance(bytes.size());
  return true;
}

// A write's completion says that the peer's NIC has the bytes, and not that they have crossed its
// bus. A read cannot overtake them there. So once a read has returned, no notice or release that is
// sent over TCP can overtake them either.
bool SendQueue::add_flush(const SliceBeingPosted& posting, Chain& chain) {
  if (posting.opcode == IBV_WR_RDMA_READ) return true;
  const auto [bytes, key] = ring_.take(1);
  if (bytes.empty()) return false;
  bounced_.push_back({bytes, nullptr});
  ++chain.bounced;
  port_.chain.add_request(IBV_WR_RDMA_READ, segment(bytes.data(), 1, key), posting.reached);
  return true;
}

void SendQueue::post(Chain chain) {
  chain.requests = port_.chain.size();
  chain.posted_at = Clock::now();
  requests_out_ += chain.requests;
  posted_.push_back(chain);
  pair_->post(port_.chain.finish()).check();
}

void SendQueue::shut(std::pmr::vector<Slice>& unfinished) {
  port_.completions.remove(id_);
  pair_.reset();
  ring_.clear();
  posting_.reset();
  posted_.clear();
  std::ranges::move(slices_, std::back_inserter(unfinished));
  slices_.clear();
}

}  // namespace towline::verbs
