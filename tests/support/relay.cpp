#include "support/relay.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/transport/backends/shm/wire.hpp>
#include <towline/transport/io/address.hpp>

namespace towline::test {
namespace {

sockaddr_in loopback(uint16_t port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}}; }

Descriptor new_socket() {
  Descriptor made(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return made;
}

bool is_readable(const Descriptor& socket, int milliseconds) {
  pollfd wanted{socket.get(), POLLIN, 0};
  return ::poll(&wanted, 1, milliseconds) > 0;
}

bool send_all(int to, std::span<const char> bytes) {
  return ::send(to, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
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

Relay::Relay(std::string owner) : owner_(std::move(owner)) {
  auto [listener, address] = listen_loopback();
  address_ = address;
  acceptor_ = std::thread(&Relay::accept, this, std::move(listener));
}

Relay::~Relay() {
  release();
  stopped_ = true;
  acceptor_.join();
  const std::scoped_lock lock(mutex_);
  for (const Descriptor& socket : sockets_) ::shutdown(socket.get(), SHUT_RDWR);
}

void Relay::accept(const Descriptor& listener) {
  for (int number = 0; !stopped_;) {
    if (!is_readable(listener, 10)) continue;
    Descriptor near(::accept4(listener.get(), {}, {}, SOCK_CLOEXEC));
    join(std::move(near), connect_loopback(owner_), number++);
  }
}

void Relay::join(Descriptor near, Descriptor far, int number) {
  const std::scoped_lock lock(mutex_);
  const int first = sockets_.emplace_back(std::move(near)).get();
  const int second = sockets_.emplace_back(std::move(far)).get();
  for (const int socket : {first, second}) ::fcntl(socket, F_SETFL, 0);
  forwarders_.emplace_back(&Relay::forward, this, first, second, number, false);
  forwarders_.emplace_back(&Relay::forward, this, second, first, number, true);
}

void Relay::forward(int from, int to, int number, bool answers) {
  std::array<char, 65'536> buffer{};
  for (ssize_t got = 0; (got = ::read(from, buffer.data(), buffer.size())) > 0;) {
    const std::span chunk = std::span(buffer).first(got);
    while (number >= held_from_ || (answers && number < answers_held_below_)) {
      if (number > 0) holds_data_ = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (number > 0 && got > 4096 && flip_.exchange(false)) chunk[got / 2] ^= 4;
    if (!(number == 0 ? forward_control(to, chunk) : send_all(to, chunk))) break;
  }
  ::shutdown(to, SHUT_WR);
}

// The sockets of `shm` are handed over, not dialled, so the relay steps into the handover.
bool Relay::forward_control(int to, std::span<char> chunk) {
  const std::scoped_lock answer_waits(control_mutex_);
  const std::string mark =
      encode(std::string_view("shm"), uint32_t{0}, uint64_t{sizeof(shm::ShmOffer)});
  const size_t found = std::string_view(chunk.data(), chunk.size()).find(mark);
  if (found == std::string_view::npos) return send_all(to, chunk);

  auto name = random_value<SocketName>();
  const Descriptor listener = listen_at(name);
  std::swap_ranges(reinterpret_cast<char*>(&name), reinterpret_cast<char*>(&name + 1),
                   &chunk[found + mark.size()]);
  if (!send_all(to, chunk) || !is_readable(listener, 60'000)) return false;
  const Descriptor owner = accept_from(listener);
  auto parcel = is_readable(owner, 60'000) ? receive_descriptors(owner) : std::nullopt;
  if (!parcel) return false;
  std::vector<int> numbers{parcel->descriptors[0].get()};
  std::vector<Descriptor> theirs;
  for (int number = 1; number < std::ssize(parcel->descriptors); ++number) {
    auto [near, far] = socket_pair(SOCK_STREAM);
    join(std::move(near), std::move(parcel->descriptors[number]), number);
    numbers.push_back(theirs.emplace_back(std::move(far)).get());
  }
  return send_descriptors(connect_to(name), parcel->label, numbers);
}

}  // namespace towline::test
