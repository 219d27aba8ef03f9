#include <towline/common/background.hpp>
#include <towline/common/codec.hpp>
#include <towline/transport/control/connection.hpp>
#include <towline/transport/control/lease.hpp>
#include <towline/transport/staging/shared_buffers.hpp>

namespace towline {
namespace {

// Unmapping can wait for all of this side's GPU, so a revoke must not wait for it. Until it hears
// of that, the owner only keeps the buffers from being freed.
void end_lease(Connection& connection, const Lease& lease) {
  if (const auto buffers = lease.on_device ? lease.on_device->buffers : nullptr) {
    const auto unmap = [weak = connection.weak_from_this(), buffers, grant = lease.grant] {
      buffers->unmap();
      if (const auto live = weak.lock()) live->tell(MessageKind::kUnmapped, grant);
    };
    if (!buffers->is_mapped() || !attempt([&] { run_in_background(unmap); }).ok()) unmap();
  }
  connection.tell(MessageKind::kRelease, lease.grant);
}

/// A lease that tells the owner when it has been dropped.
struct ReleasingLease : Lease {
  explicit ReleasingLease(Connection& lessee) : connection(lessee.weak_from_this()) {}
  ReleasingLease(const ReleasingLease&) = delete;
  ReleasingLease& operator=(const ReleasingLease&) = delete;
  ~ReleasingLease() {
    if (const auto live = connection.lock())
      static_cast<void>(attempt([&] { end_lease(*live, *this); }));
  }

  std::weak_ptr<Connection> connection;
};

}  // namespace

LeaseOffer::LeaseOffer(Runtime& runtime, const std::string& backend, GrantId grant,
                       const TensorSet& tensors, bool writable) {
  Backend& exporter = runtime.backend(backend);
  const Memory& memory = tensors.memory();
  if (memory.on_device()) {
    const Status obstacle = attempt([&] {
      runtime.reach(backend, memory);
      exported = exporter.export_memory(memory, writable);
    });
    const std::string buffers = exporter.stays_on_one_host() && runtime.options().allows_ipc()
                                    ? SharedBuffers::describe(memory)
                                    : "";
    for (const Span& span : memory.spans()) {
      if (!buffers.empty()) mappable.push_back(span.owner);
    }
    after_keys_ = Encoder().put_string(obstacle.message()).put_string(buffers).take();
  } else {
    exported = exporter.export_memory(memory, writable);
  }
  before_keys_ = Encoder()
                     .put(grant)
                     .put(static_cast<uint8_t>(writable))
                     .put_string(tensors.layout().serialize())
                     .take();
}

uint64_t LeaseOffer::size() const {
  return before_keys_.size() + (exported ? exported->keys.size() : 0) + after_keys_.size() + kKiB;
}

std::string LeaseOffer::serialize() && {
  return std::move(before_keys_) + Encoder().put_string(exported ? exported->keys : "").take() +
         after_keys_;
}

std::shared_ptr<const Lease> parse_lease(Connection& connection, std::string_view body) {
  Decoder in(body);
  const auto grant = in.get<GrantId>();
  std::shared_ptr<Lease> lease;
  try {
    lease = std::make_shared<ReleasingLease>(connection);
  } catch (const std::bad_alloc&) {
    connection.tell(MessageKind::kRelease, grant);
    throw;
  }
  lease->grant = grant;
  lease->writable = in.get<uint8_t>() != 0;
  lease->layout = Layout::parse(in.get_string());
  const std::string_view keys = in.get_string();
  if (!in.empty()) {
    DeviceGrant& said = lease->on_device.emplace();
    said.obstacle = printable(in.get_string());
    if (const std::string_view buffers = in.get_string(); !buffers.empty()) {
      said.buffers = std::make_shared<SharedBuffers>(buffers, lease->layout.nbytes());
    }
    if (!said.obstacle.empty()) return lease;
  }
  lease->keys = connection.route().link().import_keys(keys, lease->layout.nbytes());
  return lease;
}

}  // namespace towline
