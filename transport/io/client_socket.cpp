#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/write.hpp>
#include <fcntl.h>

#include <future>
#include <thread>

#include <towline/common/error.hpp>
#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/transport/io/client_socket.hpp>

namespace towline {

namespace asio = boost::asio;

class ClientSocket::State {
 public:
  using Tcp = asio::ip::tcp;
  using ErrorCode = boost::system::error_code;

  State(Duration limit, bool interruptible)
      : limit_(limit), deadline_(Clock::now() + limit), interruptible_(interruptible) {}

  Tcp::socket& socket() { return socket_; }

  void set_limit(Duration limit) {
    limit_ = limit;
    deadline_ = Clock::now() + limit;
  }

  std::vector<Tcp::endpoint> look_up(const Address& address) const {
    ErrorCode error;
    const auto numeric = asio::ip::make_address(address.host, error);
    if (!error) return {{numeric, address.port}};
    // The system's resolver cannot be stopped, only left behind.
    std::packaged_task task([address] {
      asio::io_context context(1);
      ErrorCode failure;
      const auto found =
          Tcp::resolver(context).resolve(address.host, std::to_string(address.port), failure);
      return std::pair(std::vector<Tcp::endpoint>(found.begin(), found.end()), failure);
    });
    auto answer = task.get_future();
    std::thread(std::move(task)).detach();
    wait_in_turns("the host's name was not resolved", [&](Clock::time_point until) {
      return answer.wait_until(until) == std::future_status::ready;
    });
    auto [endpoints, failure] = answer.get();
    if (failure) throw ConnectionError("the host is unknown: ", failure.message());
    return std::move(endpoints);
  }

  /// `start` begins one operation, and is given its handler.
  template <class Start>
  void await(Start start) {
    std::optional<ErrorCode> result;
    start([&](ErrorCode error, const auto& detail) {
      if constexpr (std::is_same_v<decltype(detail), const size_t&>) moved_ = detail;
      result = error;
    });
    context_.restart();
    wait_in_turns("no answer", [&](Clock::time_point until) {
      context_.run_until(until);
      return result.has_value();
    });
    const ErrorCode error = result.value_or(ErrorCode{});
    if (error == asio::error::connection_refused) {
      throw ConnectionError("connection refused (is anything listening there?)");
    }
    if (is_shortage(error.value())) throw ResourceError(error.message());
    if (error) throw ConnectionError(error.message());
  }

  /// By the last read or write.
  size_t moved() const { return moved_; }

 private:
  template <class Turn>
  void wait_in_turns(std::string_view missed, Turn turn) const {
    do {
      if (interruptible_) heed_interrupts();
      if (Clock::now() >= deadline_)
        throw TimeoutError(missed, " within ", format_duration(limit_));
    } while (!turn(std::min(deadline_, Clock::now() + std::chrono::milliseconds(100))));
  }

  Duration limit_;
  Clock::time_point deadline_;
  const bool interruptible_;
  size_t moved_ = 0;
  asio::io_context context_{1};
  Tcp::socket socket_{context_};
};

ClientSocket::ClientSocket(const Address& address, Duration limit, bool interruptible)
    : state_(std::make_unique<State>(limit, interruptible)) {
  const auto endpoints = state_->look_up(address);
  auto& socket = state_->socket();
  state_->await([&](auto done) { asio::async_connect(socket, endpoints, done); });
  ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
  State::ErrorCode ignored;
  socket.set_option(State::Tcp::no_delay(true), ignored);
}

ClientSocket::~ClientSocket() = default;

void ClientSocket::set_limit(Duration limit) { state_->set_limit(limit); }

Address ClientSocket::remote() const {
  State::ErrorCode error;
  const auto endpoint = state_->socket().remote_endpoint(error);
  if (error) throw ConnectionError(error.message());
  return {endpoint.address().to_string(), endpoint.port()};
}

void ClientSocket::send(std::span<const std::byte> bytes) {
  state_->await([&](auto done) {
    asio::async_write(state_->socket(), asio::buffer(bytes.data(), bytes.size()), done);
  });
}

size_t ClientSocket::receive_some(std::span<std::byte> into) {
  state_->await([&](auto done) {
    state_->socket().async_read_some(asio::buffer(into.data(), into.size()), done);
  });
  return state_->moved();
}

Descriptor ClientSocket::release() { return Descriptor(state_->socket().release()); }

}  // namespace towline
