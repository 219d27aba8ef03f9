#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/common/local_socket.hpp>
#include <towline/common/units.hpp>

namespace towline {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

/// Makes a socket, and applies `call` (`bind` or `connect`) to it with the address of `name`.
template <class Call>
Descriptor at_name(SocketName name, Call call, int type = SOCK_SEQPACKET) {
  Descriptor made(::socket(AF_UNIX, type | kFlags, 0));
  if (!made) throw_errno(errno, "cannot make a local socket");
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = text("towline-", static_cast<uint64_t>(name))
                            .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (call(made.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0) return made;
  if (errno == ECONNREFUSED) throw NotFoundError("the two are not on one host");
  throw_errno(errno, "cannot use a local socket");
}

/// A message of one label, with room for descriptors.
struct ScmRightsBuffer {
  explicit ScmRightsBuffer(uint64_t& label) : body{&label, sizeof label} {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec body;
  alignas(cmsghdr)
      std::array<char, CMSG_SPACE(DescriptorMessage::kMaxDescriptors * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Descriptor listen_at(SocketName name) {
  Descriptor listener = at_name(name, ::bind);
  if (::listen(listener.get(), SOMAXCONN) != 0) throw_errno(errno, "cannot use a local socket");
  return listener;
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor caller(::accept4(listener.get(), nullptr, nullptr, kFlags));
  if (!caller && errno != EAGAIN) throw_errno(errno, "cannot accept a local socket");
  return caller;
}

Descriptor connect_to(SocketName name) { return at_name(name, ::connect); }

Descriptor receive_datagrams_at(SocketName name) { return at_name(name, ::bind, SOCK_DGRAM); }

Descriptor send_datagrams_to(SocketName name) { return at_name(name, ::connect, SOCK_DGRAM); }

std::pair<Descriptor, Descriptor> socket_pair(int type) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, type | kFlags, 0, ends.data()) != 0) {
    throw_errno(errno, "cannot make a local socket");
  }
  const int room = kMiB;  // The system may grant less.
  for (const int end : ends) ::setsockopt(end, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

pid_t process_behind(const Descriptor& socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials.pid;
}

bool send_descriptors(const Descriptor& socket, uint64_t label, std::span<const int> descriptors) {
  if (descriptors.empty() || descriptors.size() > DescriptorMessage::kMaxDescriptors) return false;
  ScmRightsBuffer buffer(label);
  buffer.header.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
  const cmsghdr header{CMSG_LEN(descriptors.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(buffer.control.data(), &header, sizeof header);
  std::memcpy(buffer.control.data() + CMSG_LEN(0), descriptors.data(), descriptors.size_bytes());
  return ::sendmsg(socket.get(), &buffer.header, MSG_NOSIGNAL | MSG_DONTWAIT) > 0;
}

std::optional<DescriptorMessage> receive_descriptors(const Descriptor& socket) {
  DescriptorMessage message;
  ScmRightsBuffer buffer(message.label);
  if (::recvmsg(socket.get(), &buffer.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) <= 0) {
    return std::nullopt;
  }
  const cmsghdr* header = CMSG_FIRSTHDR(&buffer.header);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) return message;
  for (size_t at = CMSG_LEN(0); at + sizeof(int) <= header->cmsg_len; at += sizeof(int)) {
    int number = 0;
    std::memcpy(&number, buffer.control.data() + at, sizeof number);
    message.descriptors.emplace_back(number);
  }
  return message;
}

}  // namespace towline
