#include <towline/common/background.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/lease.hpp>

namespace towline {
namespace {

// Unmapping can wait for all of this side's GPU, so a revoke must not wait for it. Until the target
// gets kUnmapped, it only keeps the buffers from being freed.
void end_lease(Connection& connection, const Lease& lease) {
  if (const auto buffers = lease.reachability ? lease.reachability->buffers : nullptr) {
    const auto unmap = [weak = connection.weak_from_this(), buffers, grant = lease.grant] {
      buffers->unmap();
      if (const auto live = weak.lock()) live->send_lease_message(MessageKind::kUnmapped, grant);
    };
    if (!buffers->is_mapped() || !attempt([&] { run_in_background(unmap); }).ok()) unmap();
  }
  connection.send_lease_message(MessageKind::kRelease, lease.grant);
}

/// A lease that tells the target when it has been dropped.
struct ReleasingLease : Lease {
  ReleasingLease() = default;
  ReleasingLease(const ReleasingLease&) = delete;
  ReleasingLease& operator=(const ReleasingLease&) = delete;
  ~ReleasingLease() {
    if (const auto live = connection.lock())
      static_cast<void>(attempt([&] { end_lease(*live, *this); }));
  }

  /// The connection is set only once the whole reply has been parsed.
  std::weak_ptr<Connection> connection;
};

}  // namespace

std::shared_ptr<const Lease> parse_lease(Connection& connection, std::string_view body) try {
  const auto reply = decode<LeaseReply>(body);
  const auto lease = std::make_shared<ReleasingLease>();
  lease->grant = reply.grant;
  lease->writable = reply.writable;
  lease->layout = Layout::parse(reply.layout);
  const uint64_t size = lease->layout.nbytes();
  if (const auto& said = reply.reachability) {
    const auto buffers =
        said->buffers.empty() ? nullptr : std::make_shared<SharedBuffers>(said->buffers, size);
    lease->reachability = Reachability{printable(said->obstacle), buffers, said->on_gpu};
  }
  if (!reply.reachability || reply.reachability->obstacle.empty()) {
    lease->keys = connection.route().link().import_keys(reply.keys, size);
  }
  lease->connection = connection.weak_from_this();
  return lease;
} catch (const std::exception&) {
  decline_lease(connection, body);
  throw;
}

void decline_lease(Connection& connection, std::string_view body) {
  const auto grant = decode<GrantId>(body);
  connection.send_lease_message(MessageKind::kUnmapped, grant);
  connection.send_lease_message(MessageKind::kRelease, grant);
}

}  // namespace towline
