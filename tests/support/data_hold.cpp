#include "support/data_hold.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <list>

#include <towline/common/error.hpp>
#include <towline/transport/address.hpp>

namespace towline::test {
namespace {

sockaddr_in loopback(uint16_t port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}}; }

Descriptor new_socket() {
  Descriptor made(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return made;
}

bool is_readable(int socket) {
  pollfd wanted{socket, POLLIN, 0};
  return ::poll(&wanted, 1, 10) > 0;
}

/// Copies one way. While `held`, what has been read waits here, as it might in a network.
void forward(int from, int to, const std::atomic<bool>* held) {
  std::array<char, 65536> chunk{};
  for (ssize_t got = 0; (got = ::read(from, chunk.data(), chunk.size())) > 0;) {
    while (held != nullptr && *held) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (::send(to, chunk.data(), got, MSG_NOSIGNAL) != got) break;
  }
  ::shutdown(to, SHUT_WR);
}

}  // namespace

Descriptor connect_loopback(const std::string& address) {
  Descriptor socket = new_socket();
  const sockaddr_in target = loopback(Address::parse(address).port);
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) != 0) {
    throw_errno(errno, "connect");
  }
  return socket;
}

std::pair<Descriptor, std::string> listen_loopback() {
  Descriptor socket = new_socket();
  sockaddr_in bound = loopback(0);
  auto* generic = reinterpret_cast<sockaddr*>(&bound);
  socklen_t size = sizeof bound;
  if (::bind(socket.get(), generic, size) != 0 || ::listen(socket.get(), 64) != 0 ||
      ::getsockname(socket.get(), generic, &size) != 0) {
    throw_errno(errno, "listen");
  }
  return {std::move(socket), text("127.0.0.1:", ntohs(bound.sin_port))};
}

DataHold::DataHold(std::string backend, std::string owner)
    : backend_(std::move(backend)), address_(owner) {
  if (backend_ != "tcp") return;
  auto [listener, address] = listen_loopback();
  address_ = address;
  thread_ = std::thread(&DataHold::relay, this, std::move(listener), std::move(owner));
}

DataHold::~DataHold() {
  static_cast<void>(attempt([&] { release(); }));
  stopped_ = true;
  if (thread_.joinable()) thread_.join();
}

void DataHold::relay(const Descriptor& listener, const std::string& owner) {
  std::list<Descriptor> sockets;
  std::list<std::jthread> forwarders;
  while (!stopped_) {
    if (!is_readable(listener.get())) continue;
    // The first socket is the control channel.
    const std::atomic<bool>* held = sockets.empty() ? nullptr : &held_;
    const int near = sockets.emplace_back(::accept4(listener.get(), {}, {}, SOCK_CLOEXEC)).get();
    const int far = sockets.emplace_back(connect_loopback(owner)).get();
    forwarders.emplace_back(forward, near, far, held);
    forwarders.emplace_back(forward, far, near, held);
  }
  for (const Descriptor& socket : sockets) ::shutdown(socket.get(), SHUT_RDWR);
}

void DataHold::hold() { set(true); }

void DataHold::release() { set(false); }

void DataHold::set(bool held) {
  if (held_.exchange(held) == held || backend_ == "tcp") return;
  if (std::system(held ? "/sbin/tc -n fabric qdisc add dev port0 root netem loss 100%"
                       : "/sbin/tc -n fabric qdisc del dev port0 root") != 0) {
    throw ResourceError("cannot change the guest's router");
  }
}

}  // namespace towline::test
