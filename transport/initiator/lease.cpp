#include <towline/common/background.hpp>
#include <towline/common/codec.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/initiator/connection.hpp>
#include <towline/transport/initiator/lease.hpp>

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

}  // namespace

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
