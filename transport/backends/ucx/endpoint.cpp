#include <algorithm>

#include <towline/transport/backend/local_keys.hpp>
#include <towline/transport/backends/ucx/endpoint.hpp>

namespace towline::ucx {
namespace {

// A put or get cannot be cancelled, so this is also the most that a cancel waits for.
constexpr uint64_t kWindowBytes = 4 * Backlog::kSliceBytes;
constexpr size_t kWindowRequests = 1024;
constexpr size_t kSlicePieces = 256;
constexpr auto kClosePatience = std::chrono::milliseconds(200);

Status lost(ucs_status_t status) { return to_status(status, "reach the peer", Code::kConnection); }

bool is_pending(const Request& request) {
  return request && Library::get().request_check_status(request.get()) == UCS_INPROGRESS;
}

}  // namespace

Endpoint::Endpoint(Worker& worker, const std::string& remote_address, uint64_t max_message,
                   bool express)
    : worker_(worker), max_message_(max_message), express_(express) {
  ucp_ep_params_t wanted{};
  wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  wanted.address = reinterpret_cast<const ucp_address_t*>(remote_address.data());
  wanted.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  wanted.err_handler = {[](void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
                          Status& failure = static_cast<Endpoint*>(self)->failure_;
                          if (failure.ok()) failure = lost(status);
                        },
                        this};
  lost(Library::get().ep_create(worker.handle(), &wanted, &endpoint_)).check();
}

Endpoint::Unpacked& Endpoint::unpacked_for(const std::shared_ptr<const Lease>& lease) {
  if (const auto found = unpacked_.find(lease->grant); found != unpacked_.end())
    return found->second;
  std::erase_if(unpacked_, [](const auto& entry) { return entry.second.lease.expired(); });
  return unpacked_[lease->grant] = {lease, {}};
}

ucp_rkey_h Endpoint::key(Unpacked& unpacked, const GrantKeys& keys, size_t index) {
  unpacked.keys.resize(keys.packed.size());
  if (!unpacked.keys[index]) {
    ucp_rkey_h made = nullptr;
    to_status(Library::get().ep_rkey_unpack(endpoint_, keys.packed[index].data(), &made),
              "use the peer's key", Code::kConnection)
        .check();
    unpacked.keys[index].reset(made);
  }
  return unpacked.keys[index].get();
}

void Endpoint::await(Flight& flight, ucs_status_ptr_t started) {
  if (UCS_PTR_IS_ERR(started)) lost(UCS_PTR_STATUS(started)).check();
  if (started == nullptr) return;
  requests_.emplace_back(started);
  ++flight.requests;
}

void Endpoint::probe(const GrantKeys& keys) {
  const RemoteKeys::Window window = keys.windows.at(0);
  const ucp_request_param_t plain{};
  await(flights_.emplace_back(), Library::get().get_nbx(endpoint_, &probed_, 1, window.address,
                                                        key(probe_key_, keys, window.key), &plain));
}

void Endpoint::post(Flight& flight, Counters& counters) {
  const Library& ucp = Library::get();
  const Job& job = *flight.slice.job;
  const auto& registered = std::any_cast<const RegisteredMemory&>(job.batch().hold);
  const auto& keys = std::any_cast<const GrantKeys&>(job.lease()->keys);
  Unpacked& unpacked = unpacked_for(job.lease());
  for (SegmentCursor walker(flight.slice); !walker.done(); ++counters.work_requests) {
    const auto [local, offset] = walker.step();
    const RemoteKeys::Window remote = keys.windows.at(offset);
    uint64_t size = std::min({local.size(), remote.size, max_message_});
    ucp_request_param_t how{};
    if (!is_bounced(walker.span())) {  // UCX has buffers of its own for the rest.
      const auto address = reinterpret_cast<uintptr_t>(local.data());
      const Registration& part = *registered.find(address);
      size = std::min(size, part.region.end() - address);
      how.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
      how.memh = mapping_of(part).memory;
      if (walker.span().owner->device() != nullptr) {
        how.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        how.memory_type = UCS_MEMORY_TYPE_CUDA;
      }
    }
    ucp_rkey_h remote_key = key(unpacked, keys, remote.key);
    await(flight,
          job.batch().reads()
              ? ucp.get_nbx(endpoint_, local.data(), size, remote.address, remote_key, &how)
              : ucp.put_nbx(endpoint_, local.data(), size, remote.address, remote_key, &how));
    walker.advance(size);
  }
  // A put's completion only frees its source.
  const ucp_request_param_t plain{};
  if (!job.batch().reads()) await(flight, ucp.ep_flush_nbx(endpoint_, &plain));
}

bool Endpoint::feed(Backlog& backlog, Counters& counters) {
  bool fed = false;
  while (failure_.ok() && load_.bytes() < kWindowBytes && requests_.size() < kWindowRequests &&
         flights_.size() < kWindowRequests) {
    std::optional<Slice> slice = backlog.take({express_, load_.has_bulk(), kSlicePieces});
    if (!slice) break;
    fed = true;
    load_.add(*slice);
    const Status posted =
        attempt([&] { post(flights_.emplace_back(std::move(*slice)), counters); });
    if (failure_.ok()) failure_ = posted;
  }
  return fed;
}

bool Endpoint::reap(Backlog& backlog) {
  bool reaped = false;
  while (failure_.ok() && !flights_.empty()) {
    if (flights_.front().requests > 0) {
      const ucs_status_t status = Library::get().request_check_status(requests_.front().get());
      if (status == UCS_INPROGRESS) break;
      failure_ = lost(status);
      requests_.pop_front();
      --flights_.front().requests;
    } else {
      Slice slice = std::move(flights_.front().slice);
      flights_.pop_front();
      if (!slice.job) continue;
      load_.remove(slice);
      backlog.land(std::move(slice));
    }
    reaped = true;
  }
  return reaped;
}

void Endpoint::close(std::pmr::vector<Slice>& unfinished) {
  const auto destroy_keys = [&] {
    unpacked_.clear();
    probe_key_ = {};
  };
  const auto drained = [&] { return std::ranges::none_of(requests_, is_pending); };
  // Over TCP, UCX aborts an owner that answers a request after its sender has hung up.
  worker_.progress_until(drained, kClosePatience);
  if (drained()) requests_.clear();
  // Keys die before their endpoint, but for those that requests still point to.
  if (requests_.empty()) destroy_keys();
  ucp_request_param_t how{};
  how.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  how.flags = UCP_EP_CLOSE_FLAG_FORCE;
  ucs_status_ptr_t closing = Library::get().ep_close_nbx(std::exchange(endpoint_, nullptr), &how);
  if (UCS_PTR_IS_PTR(closing)) requests_.emplace_back(closing);
  worker_.progress_until(drained, kClosePatience);
  requests_.clear();
  destroy_keys();
  for (Flight& flight : flights_) {
    if (flight.slice.job) unfinished.push_back(std::move(flight.slice));
  }
  flights_.clear();
}

}  // namespace towline::ucx
