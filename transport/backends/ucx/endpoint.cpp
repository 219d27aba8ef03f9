#include <algorithm>

#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/ucx/endpoint.hpp>

namespace towline::ucx {
namespace {

// This bounds the bytes in flight. A put or get cannot be cancelled, so it is also the most that a
// cancel waits for.
constexpr uint64_t kWindowBytes = 4 * Backlog::kSliceBytes;
constexpr size_t kWindowRequests = 1024;
constexpr size_t kSlicePieces = 256;
constexpr auto kCloseTimeout = std::chrono::milliseconds(200);

Status lost(ucs_status_t status) { return to_status(status, "reach the peer", Code::kConnection); }

bool is_pending(const UcxRequest& request) {
  return request && ucp().request_check_status(request.get()) == UCS_INPROGRESS;
}

}  // namespace

UcxEndpoint::UcxEndpoint(UcxWorker& worker, const std::string& remote_address, uint64_t max_message,
                         bool urgent_only)
    : worker_(worker), max_message_(max_message), urgent_only_(urgent_only) {
  ucp_ep_params_t wanted{};
  wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  wanted.address = reinterpret_cast<const ucp_address_t*>(remote_address.data());
  wanted.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  wanted.err_handler = {[](void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
                          Status& failure = static_cast<UcxEndpoint*>(self)->failure_;
                          if (failure.ok()) failure = lost(status);
                        },
                        this};
  lost(ucp().ep_create(worker.handle(), &wanted, &endpoint_)).check();
}

UcxEndpoint::UnpackedKeys& UcxEndpoint::unpacked_for(const std::shared_ptr<const Lease>& lease) {
  if (const auto found = unpacked_.find(lease->grant); found != unpacked_.end())
    return found->second;
  std::erase_if(unpacked_, [](const auto& entry) { return entry.second.lease.expired(); });
  return unpacked_[lease->grant] = {lease, {}};
}

ucp_rkey_h UcxEndpoint::key(UnpackedKeys& unpacked, const UcxGrantKeys& keys, size_t index) {
  unpacked.keys.resize(keys.packed.size());
  if (!unpacked.keys[index]) {
    ucp_rkey_h made = nullptr;
    to_status(ucp().ep_rkey_unpack(endpoint_, keys.packed[index].data(), &made),
              "use the peer's key", Code::kConnection)
        .check();
    unpacked.keys[index].reset(made);
  }
  return unpacked.keys[index].get();
}

void UcxEndpoint::track_request(PostedSlice& posted, ucs_status_ptr_t started) {
  if (UCS_PTR_IS_ERR(started)) lost(UCS_PTR_STATUS(started)).check();
  if (started == nullptr) return;
  requests_.emplace_back(started);
  ++posted.requests;
}

void UcxEndpoint::probe(const UcxGrantKeys& keys) {
  const KeyWindow window = keys.windows.at(0);
  const ucp_request_param_t plain{};
  track_request(slices_.emplace_back(), ucp().get_nbx(endpoint_, &probed_, 1, window.address,
                                                      key(probe_key_, keys, window.key), &plain));
}

void UcxEndpoint::post(PostedSlice& posted, Counters& counters) {
  const UcxLibrary& library = ucp();
  const bool reads = posted.slice.job->batch().reads();
  const Job& job = *posted.slice.job;
  const auto& registered = std::any_cast<const RegisteredMemory&>(job.batch().hold);
  const auto& keys = std::any_cast<const UcxGrantKeys&>(job.lease()->keys);
  UnpackedKeys& unpacked = unpacked_for(job.lease());
  for (SegmentCursor cursor(posted.slice); !cursor.done(); ++counters.work_requests) {
    const auto [local, offset] = cursor.step();
    const KeyWindow remote = keys.windows.at(offset);
    uint64_t size = std::min({local.size(), remote.size, max_message_});
    ucp_request_param_t params{};
    if (!is_bounced(cursor.span())) {  // UCX copies the other spans through its own buffers.
      const auto address = reinterpret_cast<uintptr_t>(local.data());
      const Registration& part = *registered.find(address);
      size = std::min(size, part.region.end() - address);
      params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
      params.memh = mapping_of(part).memory;
      if (cursor.span().owner->device() != nullptr) {
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        params.memory_type = UCS_MEMORY_TYPE_CUDA;
      }
    }
    ucp_rkey_h rkey = key(unpacked, keys, remote.key);
    track_request(
        posted,
        reads ? library.get_nbx(endpoint_, local.data(), size, remote.address, rkey, &params)
              : library.put_nbx(endpoint_, local.data(), size, remote.address, rkey, &params));
    cursor.advance(size);
  }
  // A put's completion only frees its source, so a flush must show that the bytes have landed.
  const ucp_request_param_t plain{};
  if (!reads) track_request(posted, ucp().ep_flush_nbx(endpoint_, &plain));
}

bool UcxEndpoint::post_slices(Backlog& backlog, Counters& counters) {
  bool has_posted = false;
  while (failure_.ok() && in_flight_.bytes() < kWindowBytes && requests_.size() < kWindowRequests &&
         slices_.size() < kWindowRequests) {
    std::optional<Slice> slice = backlog.take({urgent_only_, in_flight_.has_bulk(), kSlicePieces});
    if (!slice) break;
    has_posted = true;
    in_flight_.add(*slice);
    const Status status = attempt([&] { post(slices_.emplace_back(std::move(*slice)), counters); });
    if (failure_.ok()) failure_ = status;
  }
  return has_posted;
}

bool UcxEndpoint::reap(Backlog& backlog) {
  bool reaped = false;
  while (failure_.ok() && !slices_.empty()) {
    if (slices_.front().requests > 0) {
      const ucs_status_t status = ucp().request_check_status(requests_.front().get());
      if (status == UCS_INPROGRESS) break;
      failure_ = lost(status);
      requests_.pop_front();
      --slices_.front().requests;
    } else {
      Slice slice = std::move(slices_.front().slice);
      slices_.pop_front();
      if (!slice.job) continue;
      in_flight_.remove(slice);
      backlog.land(std::move(slice));
    }
    reaped = true;
  }
  return reaped;
}

void UcxEndpoint::close(std::pmr::vector<Slice>& unfinished) {
  const auto destroy_keys = [&] {
    unpacked_.clear();
    probe_key_ = {};
  };
  const auto drained = [&] { return std::ranges::none_of(requests_, is_pending); };
  // Requests drain first, because over TCP, UCX aborts a target that answers a request after its
  // sender has hung up.
  worker_.progress_until(drained, kCloseTimeout);
  if (drained()) requests_.clear();
  // Keys are destroyed before their endpoint, unless requests still point to them.
  if (requests_.empty()) destroy_keys();
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  ucs_status_ptr_t closing = ucp().ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
  if (UCS_PTR_IS_PTR(closing)) requests_.emplace_back(closing);
  worker_.progress_until(drained, kCloseTimeout);
  requests_.clear();
  destroy_keys();
  for (PostedSlice& posted : slices_) {
    if (posted.slice.job) unfinished.push_back(std::move(posted.slice));
  }
  slices_.clear();
}

}  // namespace towline::ucx
