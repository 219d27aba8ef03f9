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
  if (const auto buffers = lease.reachability ? lease.reachability->buffers : nullptr) {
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
  ReleasingLease() = default;
  ReleasingLease(const ReleasingLease&) = delete;
  ReleasingLease& operator=(const ReleasingLease&) = delete;
  ~ReleasingLease() {
    if (const auto live = connection.lock())
      static_cast<void>(attempt([&] { end_lease(*live, *this); }));
  }

  /// Empty until all of the lease has been read.
  std::weak_ptr<Connection> connection;
};

void read_lease(Lease& lease, Link& link, std::string_view body) {
  Decoder in(body);
  lease.grant = in.get<GrantId>();
  lease.writable = in.get<uint8_t>() != 0;
  lease.layout = Layout::parse(in.get_string());
  const std::string_view keys = in.get_string();
  if (!in.empty()) {
    Reachability& said = lease.reachability.emplace();
    said.obstacle = printable(in.get_string());
    if (const std::string_view buffers = in.get_string(); !buffers.empty()) {
      said.buffers = std::make_shared<SharedBuffers>(buffers, lease.layout.nbytes());
    }
    said.on_gpu = in.get<uint8_t>() != 0;
    if (!said.obstacle.empty()) return;
  }
  lease.keys = link.import_keys(keys, lease.layout.nbytes());
}

/// CUDA shares only whole buffers, so a mapping of any other grant would show more than that.
bool fills_its_buffers(const Granted& granted) {
  const std::set<const Allocation*> whole = granted.whole_allocations();
  return std::ranges::all_of(granted.memory.spans(), [&](const Span& span) {
    return span.owner->device() == nullptr || whole.contains(span.owner.get());
  });
}

}  // namespace

LeaseOffer::LeaseOffer(Runtime& runtime, const std::string& backend, GrantId grant,
                       const Layout& layout, const Granted& granted) {
  Backend& exporter = runtime.backend(backend);
  const Memory& memory = granted.memory;
  std::string obstacle;
  std::string buffers;
  if (memory.on_device()) {
    obstacle = attempt([&] {
                 runtime.reach(backend, memory);
                 exported = exporter.export_memory(granted);
               }).message();
  } else {
    exported = exporter.export_memory(granted);
  }
  if (exported && !exported->obstacle.empty()) {
    obstacle = std::move(exported->obstacle);
    exported.reset();
  }
  if (memory.on_device() && exporter.stays_on_one_host() && runtime.options().allows_ipc()) {
    if (runtime.options().gpu_path == "any_ipc" || fills_its_buffers(granted)) {
      buffers = SharedBuffers::describe(memory);
    } else if (!obstacle.empty()) {
      obstacle +=
          ", and CUDA IPC would show the rest of the grant's buffer (expose an arena, or set the "
          "owner's gpu_path to any_ipc)";
    }
  }
  if (!buffers.empty()) {
    for (const Span& span : memory.spans()) mappable.push_back(span.owner);
  }
  if (memory.on_device() || !exported) {
    after_keys_ = Encoder()
                      .put_string(obstacle)
                      .put_string(buffers)
                      .put(static_cast<uint8_t>(memory.on_device()))
                      .take();
  }
  before_keys_ = Encoder()
                     .put(grant)
                     .put(static_cast<uint8_t>(granted.writable))
                     .put_string(layout.serialize())
                     .take();
}

uint64_t LeaseOffer::size() const {
  return before_keys_.size() + (exported ? exported->keys.size() : 0) + after_keys_.size() + kKiB;
}

std::string LeaseOffer::serialize() {
  return std::move(before_keys_) + Encoder().put_string(exported ? exported->keys : "").take() +
         after_keys_;
}

std::shared_ptr<const Lease> parse_lease(Connection& connection, std::string_view body) try {
  const auto lease = std::make_shared<ReleasingLease>();
  read_lease(*lease, connection.route().link(), body);
  lease->connection = connection.weak_from_this();
  return lease;
} catch (const std::exception&) {
  decline_lease(connection, body);
  throw;
}

void decline_lease(Connection& connection, std::string_view body) {
  const auto grant = Decoder(body).get<GrantId>();
  connection.tell(MessageKind::kUnmapped, grant);
  connection.tell(MessageKind::kRelease, grant);
}

}  // namespace towline
