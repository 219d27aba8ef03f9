#include <towline/common/codec.hpp>
#include <towline/transport/control/connection.hpp>
#include <towline/transport/control/lease.hpp>
#include <towline/transport/staging/shared_buffers.hpp>

namespace towline {
namespace {

void end_lease(const std::shared_ptr<Connection>& connection, const Lease& lease) {
  const std::shared_ptr<SharedBuffers> buffers =
      lease.on_device ? lease.on_device->buffers : nullptr;
  // The owner must not free what is still mapped here, and unmapping can wait for the device.
  const auto unmap_first = [connection, buffers, grant = lease.grant] {
    if (buffers) buffers->unmap();
    connection->release(grant);
  };
  if (!buffers || !connection->runtime().workers().post(unmap_first)) unmap_first();
}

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
    const bool shares = exporter.stays_on_one_host() && runtime.options().gpu_path != "staged";
    after_keys_ = Encoder()
                      .put_string(obstacle.message())
                      .put_string(shares ? SharedBuffers::describe(memory) : "")
                      .take();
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
  const std::shared_ptr<Lease> lease(new Lease, [weak = connection.weak_from_this()](Lease* spent) {
    const std::unique_ptr<Lease> owned(spent);
    if (const auto live = weak.lock()) end_lease(live, *owned);
  });
  Decoder in(body);
  lease->grant = in.get<GrantId>();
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
