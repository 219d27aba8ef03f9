#include <algorithm>
#include <cstring>

#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/libfabric/pairing.hpp>
#include <towline/transport/backends/libfabric/sender.hpp>

namespace towline::libfabric {
namespace {

// A request cannot be cancelled, so these also bound what a cancel waits for.
constexpr uint64_t kBulkBytesInFlight = 4 * Backlog::kSliceBytes;
constexpr uint64_t kMostBytesInFlight = kBulkBytesInFlight + 2 * Backlog::kSliceBytes;
constexpr size_t kPiecesInSlice = 64;

}  // namespace

FabricSender::FabricSender(FabricDomain& domain, size_t index, Counters& counters)
    : domain_(domain), index_(index), counters_(counters), endpoint_(domain) {
  idle_requests_.reserve(kQueueDepth);
  idle_slices_.reserve(kQueueDepth);
  for (FabricRequest& request : requests_) idle_requests_.push_back(&request);
  for (FabricSlice& slice : slices_) idle_slices_.push_back(&slice);
}

void FabricSender::meet(const std::vector<TargetPort>& ports, const std::vector<size_t>& probed) {
  for (const TargetPort& port : ports) ports_.push_back(endpoint_.add_peer(port.address));
  bytes_moved_ = std::vector<std::atomic<uint64_t>>(ports.size());
  for (const size_t port : probed) probes_.emplace_back(port, ports[port].sample);
}

bool FabricSender::reap(Backlog& backlog) {
  std::array<fi_cq_entry, 64> entries;
  const std::span completed = endpoint_.poll(entries);
  for (const fi_cq_entry& entry : completed) {
    FabricRequest& request = *static_cast<FabricRequest*>(entry.op_context);
    FabricSlice* posted = request.slice;
    const uint64_t size = request.local.size();
    if (posted != nullptr && !request.block.bytes.empty() && posted->slice.job->batch().reads()) {
      std::memcpy(request.local.data(), request.block.bytes.data(), size);
    }
    release_block(request);
    idle_requests_.push_back(&request);
    if (posted == nullptr) continue;
    posted->left -= size;
    if (posted->left > 0) continue;
    bytes_moved_[posted->port] += posted->slice.bytes;
    in_flight_.remove(posted->slice);
    idle_slices_.push_back(posted);
    backlog.land(std::move(posted->slice));
  }
  return !completed.empty();
}

bool FabricSender::flush() {
  while (!idle_requests_.empty()) {
    if (probes_.empty() && !cursor_) return in_flight_.bytes() < kMostBytesInFlight;
    if (!(cursor_ ? post_segment(*cursor_) : post_probe())) break;
  }
  return false;
}

SliceLimits FabricSender::limits() const {
  // EFA keeps no order, so an urgent slice needs no endpoint of its own to pass bulk.
  return {.urgent_only = in_flight_.bytes() >= kBulkBytesInFlight ||
                         idle_requests_.size() < 2 * kPiecesInSlice,
          .max_pieces = kPiecesInSlice,
          .rail = index_};
}

void FabricSender::start(Slice slice, std::span<const size_t> partners) {
  in_flight_.add(slice);
  cursor_.emplace(slice);
  // Each slice in flight has a request, so there is an idle slice while there is an idle request.
  posting_ = idle_slices_.back();
  idle_slices_.pop_back();
  const uint64_t bytes = slice.bytes;
  *posting_ = {std::move(slice), partners[turn_++ % partners.size()], bytes};
}

bool FabricSender::post_probe() {
  FabricRequest& request = *idle_requests_.back();
  request = {.local = {&probed_, 1}, .block = domain_.take_block()};
  const auto& [port, sample] = probes_.back();
  if (!post(true, port, sample, request.block.descriptor)) return false;
  probes_.pop_back();
  return true;
}

bool FabricSender::post_segment(SegmentCursor& cursor) {
  const Job& job = *posting_->slice.job;
  const bool reads = job.batch().reads();
  const auto [local, offset] = cursor.step();
  const KeyWindow remote = std::any_cast<const FabricGrantKeys&>(job.lease()->keys)
                               .windows.at(posting_->port)
                               .at(offset);
  uint64_t size = std::min({local.size(), remote.size, domain_.max_message()});
  FabricRequest& request = *idle_requests_.back();
  void* descriptor = nullptr;
  if (is_bounced(cursor.span())) {
    request.block = domain_.take_block();
    descriptor = request.block.descriptor;
    size = std::min(size, request.block.bytes.size());
    if (!reads) std::memcpy(request.block.bytes.data(), local.data(), size);
  } else {
    const auto& keys = std::any_cast<const std::shared_ptr<NearRegistrations>&>(job.batch().hold);
    const auto address = reinterpret_cast<uintptr_t>(local.data());
    const Registration& part = *keys->on_device[index_].find(address);
    descriptor = fi_mr_desc(region_of(part).handle.get());
    size = std::min(size, part.region.end() - address);
  }
  request.slice = posting_;
  request.local = local.first(size);
  if (!post(reads, posting_->port, remote, descriptor)) return false;
  ++counters_.work_requests;
  cursor.advance(size);
  if (cursor.done()) cursor_.reset();
  return true;
}

bool FabricSender::post(bool reads, size_t port, KeyWindow remote, void* descriptor) {
  FabricRequest& request = *idle_requests_.back();
  const std::span bytes = request.block.bytes.empty() ? request.local : request.block.bytes;
  const iovec here{bytes.data(), request.local.size()};
  const fi_rma_iov there{remote.address, request.local.size(), remote.key};
  const fi_msg_rma message{&here, &descriptor, 1, ports_[port], &there, 1, &request.context, 0};
  // Without FI_DELIVERY_COMPLETE, a write's completion would only free its source.
  const ssize_t result =
      reads ? fi_readmsg(endpoint_.handle(), &message, FI_COMPLETION)
            : fi_writemsg(endpoint_.handle(), &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  if (result == -FI_EAGAIN) {
    release_block(request);
    return false;
  }
  if (result != 0) {
    throw ConnectionError("cannot post on ", domain_.name(), ": ",
                          ofi().strerror(static_cast<int>(-result)));
  }
  idle_requests_.pop_back();
  return true;
}

void FabricSender::release_block(FabricRequest& request) {
  if (!request.block.bytes.empty()) domain_.give_back(std::exchange(request.block, {}));
}

void FabricSender::close(Backlog& backlog) {
  endpoint_.close();
  cursor_.reset();
  for (FabricRequest& request : requests_) release_block(request);
  for (FabricSlice& posted : slices_) {
    if (posted.slice.job) backlog.drop(std::move(posted.slice));
  }
}

}  // namespace towline::libfabric
