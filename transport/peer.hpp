#pragma once

#include <memory>
#include <string>

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/prepared.hpp>

namespace towline {

/// A transfer that its caller has planned, in offsets of local memory and of a grant.
struct PlannedTransfer {
  Memory local;
  Plan plan;
  /// Whether it passes the transfers that are not.
  bool urgent = false;
  /// All that it waits for. For a device's memory, get it from `gate_for`.
  std::optional<Event> after = {};
  /// As in TransferOptions.
  bool checksum = false;
  /// Whether these bytes will not be read again. On `shm` they are then not mapped, if they can be
  /// copied otherwise, so that they do not count towards this process's resident size.
  bool once = false;
};

/// A connection to another agent. Any thread may use it. It closes once the last copy is gone and
/// its transfers have ended. After the peer is lost, everything fails with the reason.
class Peer {
 public:
  const std::string& address() const;
  /// "shm", "verbs", "tcp" or "ucx": the one in use now.
  std::string backend() const;
  /// The devices or sockets in use now, and why any better backend was passed over or is down.
  /// Then, if any transfer has involved a GPU, how the last to be planned reaches it.
  std::string route() const;
  bool connected() const;
  /// Whether local memory is registered at its first transfer, so that it pays to reuse some.
  bool registers_memory() const;

  /// Fills each tensor of `into` from the tensor of the same name in the peer's grant.
  /// It does not wait for the peer: an unknown name or a mismatch fails the transfer, before any
  /// byte moves. The transfer holds `into`'s memory until it ends.
  Transfer read(std::string grant, TensorSet into, TransferOptions options = {}) const;

  /// Copies each tensor of `from` to the tensor of the same name in the peer's writable grant.
  Transfer write(std::string grant, TensorSet from, TransferOptions options = {}) const;

  /// The same by offsets. A plan that reaches outside either side fails the transfer.
  Transfer read_planned(std::string grant, PlannedTransfer planned) const;
  Transfer write_planned(std::string grant, PlannedTransfer planned) const;

  /// Maps a grant that is the whole of a shared allocation on this host, or throws the reason why
  /// not. The pages are the owner's until they are written to, which only this process sees.
  /// The mapping outlasts the grant and the peer.
  std::shared_ptr<Allocation> map(std::string grant) const;

  /// Plans a `read` or `write` to be run many times. Waits for the peer, and throws what the
  /// transfer would fail with before any byte moved.
  Prepared prepare_read(std::string grant, TensorSet into, PrepareOptions options = {}) const;
  Prepared prepare_write(std::string grant, TensorSet from, PrepareOptions options = {}) const;

  /// Asks the peer's Service of that name, and waits for its answer.
  std::string call(std::string_view service, std::string_view request) const;
  /// As `call`, in order with it, but does not wait. `answer` is filled before the event ends.
  Event ask(std::string_view service, std::string_view request,
            std::shared_ptr<std::string> answer = nullptr) const;
  /// As `ask`, but the answer and any error are dropped.
  void send(std::string_view service, std::string_view request) const;

  /// Fails the transfers under way and disconnects.
  void close() const;

 private:
  friend class Agent;
  Peer(std::shared_ptr<const void> agent, const std::shared_ptr<Connection>& connection);

  std::shared_ptr<const void> agent_;
  std::shared_ptr<Connection> connection_;
};

}  // namespace towline
