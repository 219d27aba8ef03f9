#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <vector>

#include <towline/common/descriptor.hpp>

// These functions handle the Unix sockets over which descriptors pass between the processes of one
// host. The backend `shm` sets its links up with them and passes a grant's files, and
// DescriptorOffer answers with them. None of them blocks, so any thread may call them.

namespace towline {

/// A name in the abstract socket namespace. Each network namespace has its own set of names.
enum class SocketName : uint64_t {};

Descriptor listen_at(SocketName name);
/// Returns an empty descriptor when no caller is waiting.
Descriptor accept_from(const Descriptor& listener);
/// Throws NotFoundError when nothing listens there.
Descriptor connect_to(SocketName name);

/// These are the two ends for datagrams, which need no accepting.
Descriptor receive_datagrams_at(SocketName name);
Descriptor send_datagrams_to(SocketName name);

/// `type` is SOCK_STREAM or SOCK_SEQPACKET.
std::pair<Descriptor, Descriptor> socket_pair(int type);

/// Returns the process at the other end, or 0 if it is outside this process's PID namespace.
pid_t process_behind(const Descriptor& socket);

/// A set of descriptors, with a label by which the receiver recognises them.
struct DescriptorMessage {
  static constexpr size_t kMaxDescriptors = 128;

  uint64_t label = 0;
  std::vector<Descriptor> descriptors;
};

/// Returns false if the socket is full or closed, or if there are no descriptors or too many.
bool send_descriptors(const Descriptor& socket, uint64_t label, std::span<const int> descriptors);
/// Returns the next message, if one is waiting. Descriptors that this process has no room for are
/// missing from its end.
std::optional<DescriptorMessage> receive_descriptors(const Descriptor& socket);

}  // namespace towline
