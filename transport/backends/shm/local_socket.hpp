#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <vector>

#include <towline/common/descriptor.hpp>

// Unix sockets that carry descriptors. None of these calls blocks.

namespace towline::shm {

/// A name in the abstract namespace, which each network namespace has one of.
enum class SocketName : uint64_t {};

Descriptor listen_at(SocketName name);
/// Empty when no caller is waiting.
Descriptor accept_from(const Descriptor& listener);
/// Throws NotFoundError when nothing listens there.
Descriptor connect_to(SocketName name);

/// `type` is SOCK_STREAM or SOCK_SEQPACKET.
std::pair<Descriptor, Descriptor> socket_pair(int type);

/// The process at the other end; 0 when it is outside this one's PID namespace.
pid_t process_behind(const Descriptor& socket);

/// Descriptors, under a number that the receiver can tell them by.
struct DescriptorMessage {
  static constexpr size_t kMaxDescriptors = 128;

  uint64_t label = 0;
  std::vector<Descriptor> descriptors;
};

/// False when the socket is full or closed.
bool send_descriptors(const Descriptor& socket, uint64_t label, std::span<const int> descriptors);
/// Descriptors that this process has no room for are missing from the end.
std::optional<DescriptorMessage> receive_descriptors(const Descriptor& socket);

}  // namespace towline::shm
