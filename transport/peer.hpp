#pragma once

#include <memory>
#include <string>
#include <vector>

#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/prepared.hpp>

namespace towline {

/// A transfer that its caller has planned, in offsets of local memory and of a grant.
struct PlannedTransfer {
  Memory local;
  Plan plan;
  /// True if the transfer goes ahead of the transfers that are not urgent.
  bool urgent = false;
  /// The only thing that the transfer waits for. For a device's memory, get it from `gate_for`.
  std::optional<Event> after = {};
  /// This has the meaning of `TransferOptions::checksum`.
  bool checksum = false;
  /// True if these bytes will not be read again. The backend `shm` then avoids mapping them if it
  /// can copy them another way, so that they do not count towards this process's resident size.
  bool once = false;
};

/// A copy from pinned host memory, which a device can make with no help from the host.
struct PinnedRead {
  Plan plan;
  Memory source;
};

/// The state of one rail, which joins a NIC port of this host to one of the peer's.
struct RailStatus {
  /// The two ports, each named as in the option `nic`.
  std::string local_port;
  std::string remote_port;
  /// The ports' line rates in bytes per second, or 0 where a port does not tell.
  uint64_t local_rate = 0;
  uint64_t remote_rate = 0;
  /// The addresses, traffic class and queue pairs in use, for people to read.
  std::string details;
  /// The reason why the rail is down. It is empty while the rail is up.
  std::string problem;
  /// The bytes that this side's transfers have moved on the rail.
  uint64_t bytes = 0;
  /// True until the rail's first attempt to connect has ended.
  bool connecting = false;
};

/// Formats a port's rate as its makers give it, as in "400 Gb/s".
std::string format_line_rate(uint64_t bytes_per_second);

/// A peer is a connection to another agent. Any thread may use it. The connection closes once the
/// last copy of the handle is gone and its transfers have ended. After the other agent is lost,
/// every call and transfer fails with the reason.
class Peer {
 public:
  const std::string& address() const;
  /// Returns the backend that is in use now: "shm", "verbs", "tcp", "ucx" or "libfabric".
  std::string backend() const;
  /// Describes the devices or sockets in use now, and why any better backend was passed over or is
  /// down. If a transfer has involved a GPU, this also says how the last one to be planned reaches
  /// the GPU.
  std::string route() const;
  /// Lists the rails to the peer. It is empty unless the backend is `verbs` or `libfabric`.
  std::vector<RailStatus> rails() const;
  bool connected() const;
  /// Returns true if local memory is registered at its first transfer, so that it pays to reuse
  /// buffers.
  bool registers_memory() const;

  /// Fills each tensor of `into` from the tensor of the same name in the peer's grant. The call
  /// does not wait for the peer, so an unknown name or a mismatch fails the transfer, before any
  /// byte moves. The transfer holds `into`'s memory until it ends.
  Transfer read(std::string grant, TensorSet into, TransferOptions options = {}) const;

  /// Copies each tensor of `from` to the tensor of the same name in the peer's writable grant.
  Transfer write(std::string grant, TensorSet from, TransferOptions options = {}) const;

  /// These read and write by offsets instead of names. A plan that reaches outside either side
  /// fails the transfer.
  Transfer read_planned(std::string grant, PlannedTransfer planned) const;
  Transfer write_planned(std::string grant, PlannedTransfer planned) const;

  /// Maps a grant that is the whole of a shared allocation on this host, or throws the reason why
  /// it cannot. The pages are the owner's until this process writes to them, and only this process
  /// sees its writes. The mapping outlasts the grant and the peer.
  std::shared_ptr<Allocation> map(std::string grant) const;

  /// Turns a plan that reads from a grant into a copy from its mapping. It never waits, and returns
  /// nothing unless the grant is shared memory on this host, and earlier reads into a GPU have
  /// pinned those bytes. A revoke neither waits for such a copy nor fails it, so use this only for
  /// bytes that their owner never changes.
  std::optional<PinnedRead> find_pinned(std::string_view grant, Plan plan) const;

  /// Counts the bytes of such a copy in the agent's stats.
  void count_pinned_read(uint64_t bytes) const;

  /// These plan a `read` or a `write` that is to be run many times. They wait for the peer, and
  /// throw any error that the transfer would meet before its first byte moved.
  Prepared prepare_read(std::string grant, TensorSet into, PrepareOptions options = {}) const;
  Prepared prepare_write(std::string grant, TensorSet from, PrepareOptions options = {}) const;

  /// Asks the peer's Service of that name, and waits for its answer.
  std::string call(std::string_view service, std::string_view request) const;
  /// Sends a request like `call`, and in order with calls, but does not wait. `answer` is filled
  /// before the event ends.
  Event ask(std::string_view service, std::string_view request,
            std::shared_ptr<std::string> answer = nullptr) const;
  /// Sends a request like `ask`, but drops the answer and any error.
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
