#include <algorithm>
#include <cstring>
#include <utility>

#include <towline/transport/verbs/send_queue.hpp>

namespace towline::verbs {
namespace {

// Several chains fill the window, so the NIC has work while the thread wakes for a completion.
// The window is also the most that a cancel waits for.
constexpr uint64_t kChainBytes = 2 * kMiB;
constexpr uint64_t kWindowBytes = 8 * kMiB;

bool is_bounced(const Span& span) { return span.owner->size() <= BounceRing::kThreshold; }

ibv_sge segment(const std::byte* data, uint64_t size, uint32_t key) {
  return {reinterpret_cast<uintptr_t>(data), static_cast<uint32_t>(size), key};
}

}  // namespace

void Job::register_local(Device& device) {
  std::vector<Span> whole;
  for (const Span& span : batch_.local.spans()) {
    if (!is_bounced(span)) whole.push_back({span.owner->data(), span.owner->size(), span.owner});
  }
  if (whole.empty()) return;
  const bool reads = batch_.direction == Direction::kRead;
  registered_ =
      device.registrations().acquire(whole, reads ? Access::kLocalWrite : Access::kLocalRead);
}

void Job::end(Status status) {
  if (std::exchange(ended_, true)) return;
  registered_ = {};
  batch_.end(std::move(status));
}

SendQueue::SendQueue(Loop& loop, std::unique_ptr<QueuePair> pair, Counters& counters,
                     Duration patience, std::function<void(Status)> on_failure)
    : loop_(loop),
      counters_(counters),
      on_failure_(std::move(on_failure)),
      pair_(std::move(pair)),
      signal_(loop, pair_->completion_signal()),
      stalls_(loop, patience) {}

void SendQueue::submit(const std::shared_ptr<Job>& job) {
  const bool accepted = loop_.post([self = shared_from_this(), job] {
    if (!self->closed_.ok()) {
      job->end(self->closed_);
      return;
    }
    self->unposted_.push_back(job);
    self->pump();
  });
  if (!accepted) job->end({Code::kCancelled, "the agent was closed"});
}

void SendQueue::cancel(const std::shared_ptr<Job>& job, Status why) {
  loop_.post([job, why = std::move(why)] {
    if (job->failure_.ok()) job->failure_ = why;
    settle(*job);
  });
}

void SendQueue::close(Status why) {
  loop_.post([self = shared_from_this(), why = std::move(why)] { self->shut(why); });
}

void SendQueue::settle(Job& job) {
  if (job.chains_out_ == 0 && job.all_posted()) job.end(job.failure_);
}

void SendQueue::pump() {
  if (!closed_.ok()) return;
  Status status = pair_->rearm();
  if (status.ok()) status = reap();
  if (status.ok()) status = post_chains();
  if (!status.ok()) {
    fail(status);
  } else if (busy()) {
    stalls_.watch(shared_from_this());
    signal_.when_readable([self = shared_from_this()] { self->pump(); });
  }
}

Status SendQueue::reap() {
  completed_.clear();
  Status status = pair_->poll(completed_);
  counters_.completions += completed_.size();
  // A queue pair completes in order, so each completion is the oldest chain's.
  for (size_t count = completed_.size(); count > 0; --count) {
    const Chain chain = std::move(posted_.front());
    posted_.pop_front();
    stalls_.progress();
    for (const auto& [bytes, destination] : chain.bounced) {
      if (destination != nullptr) std::memcpy(destination, bytes.data(), bytes.size());
      if (ring_) ring_->free(bytes.size());
    }
    requests_out_ -= chain.requests;
    bytes_out_ -= chain.bytes;
    --chain.job->chains_out_;
    settle(*chain.job);
  }
  return status;
}

Status SendQueue::post_chains() {
  const size_t longest = std::min(kChainRequests, pair_->depth());
  while (!unposted_.empty() && bytes_out_ < kWindowBytes &&
         requests_out_ + longest <= pair_->depth()) {
    Chain chain{unposted_.front()};
    Job& job = *chain.job;
    // Registering the ring can fail. Without it no write can be flushed, so that ends the link.
    Status status = attempt([&] {
      while (chain.requests < longest && chain.bytes < kChainBytes && !job.all_posted()) {
        if (!(job.has_pieces() ? add_piece(chain) : add_flush(chain))) break;
      }
    });
    if (!status.ok()) return status;
    const bool finished = job.all_posted();
    if (finished) unposted_.pop_front();
    if (chain.requests == 0) {
      if (!finished) break;  // The ring is full until a chain completes.
      settle(job);
      continue;
    }

    ibv_send_wr& last = requests_[chain.requests - 1];
    last.next = nullptr;
    last.send_flags = IBV_SEND_SIGNALED;
    ++job.chains_out_;
    requests_out_ += chain.requests;
    bytes_out_ += chain.bytes;
    counters_.work_requests += chain.requests;
    ++counters_.doorbells;
    posted_.push_back(std::move(chain));
    status = pair_->post(requests_.data());
    if (!status.ok()) return status;
  }
  return {};
}

bool SendQueue::add_piece(Chain& chain) {
  Job& job = *chain.job;
  const Batch& batch = job.batch_;
  const bool reads = batch.direction == Direction::kRead;
  const Piece piece = job.cursor_.piece();
  const std::span local = job.local_.at(batch.local_offset(piece));
  const RemoteKeys::Window remote =
      std::any_cast<const RemoteKeys&>(batch.lease->keys).at(batch.remote_offset(piece));
  const uint64_t size =
      std::min({piece.size, local.size(), remote.size, pair_->device().max_message()});

  ibv_sge from{};
  if (is_bounced(batch.local.spans()[job.local_.index()])) {
    const auto [bytes, key] = bounce(size);
    if (bytes.empty()) return false;
    if (!reads) std::memcpy(bytes.data(), local.data(), bytes.size());
    chain.bounced.push_back({bytes, reads ? local.data() : nullptr});
    from = segment(bytes.data(), bytes.size(), key);
  } else {
    const auto address = reinterpret_cast<uintptr_t>(local.data());
    const Registration& part = *job.registered_.find(address);
    from = segment(local.data(), std::min(size, part.region.end() - address),
                   memory_region(part).lkey);
  }
  add_request(chain, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, from, remote);
  job.cursor_.advance(from.length);
  if (!reads) job.unflushed_ = remote;
  return true;
}

// A write's completion says that the peer's NIC has the bytes, not that they have crossed its bus.
// A read cannot pass them there, so once one returns, no notice or release sent by TCP can either.
bool SendQueue::add_flush(Chain& chain) {
  const auto [bytes, key] = bounce(1);
  if (bytes.empty()) return false;
  chain.bounced.push_back({bytes, nullptr});
  add_request(chain, IBV_WR_RDMA_READ, segment(bytes.data(), 1, key),
              std::exchange(chain.job->unflushed_, std::nullopt).value_or(RemoteKeys::Window{}));
  return true;
}

void SendQueue::add_request(Chain& chain, ibv_wr_opcode opcode, ibv_sge local,
                            RemoteKeys::Window remote) {
  const size_t index = chain.requests++;
  chain.bytes += local.length;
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

BounceRing::Space SendQueue::bounce(uint64_t size) {
  if (!ring_) ring_.emplace(pair_->device());
  return ring_->take(size);
}

void SendQueue::fail(const Status& why) {
  on_failure_(why);
  shut(why);
}

void SendQueue::shut(const Status& why) {
  if (!closed_.ok()) return;
  closed_ = why;
  signal_.close();
  stalls_.cancel();
  pair_.reset();  // Local memory is quiet from here on.
  ring_.reset();
  for (const Chain& chain : std::exchange(posted_, {})) chain.job->end(why);
  for (const auto& job : std::exchange(unposted_, {})) job->end(why);
}

}  // namespace towline::verbs
