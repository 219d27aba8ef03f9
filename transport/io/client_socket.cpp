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
#include <towline/transport/io/tcp_options.hpp>

namespace towline {

namespace asio = boost::asio;

struct ClientSocket::SocketState {
  using Tcp = asio::ip::tcp;
  using ErrorCode = boost::system::error_code;

  bool interruptible = true;
  Duration limit = {};
  Clock::time_point deadline;
  asio::io_context context{1};
  Tcp::socket socket{context};

  std::vector<Tcp::endpoint> look_up(const Address& address) const {
    ErrorCode error;
    const auto numeric = asio::ip::make_address(address.host, error);
    if (!error) return {{numeric, address.port}};
    // The system's resolver cannot be cancelled, so it runs on a thread that can be abandoned.
    std::packaged_task task([address] {
      asio::io_context own_context(1);
      ErrorCode failure;
      const auto found =
          Tcp::resolver(own_context).resolve(address.host, std::to_string(address.port), failure);
      return std::pair(std::vector<Tcp::endpoint>(found.begin(), found.end()), failure);
    });
    auto answer = task.get_future();
    std::thread(std::move(task)).detach();
    wait_for("the host's name was not resolved", [&](Clock::time_point until) {
      return answer.wait_until(until) == std::future_status::ready;
    });
    auto [endpoints, failure] = answer.get();
    if (failure) throw ConnectionError("the host is unknown: ", failure.message());
    return std::move(endpoints);
  }

  /// Runs one operation to its end, and returns the bytes that it moved. `start` begins the
  /// operation with the handler that it is given.
  template <class Start>
  size_t await(Start start) {
    std::optional<ErrorCode> result;
    size_t moved = 0;
    start([&](ErrorCode error, const auto& detail) {
      if constexpr (std::is_same_v<decltype(detail), const size_t&>) moved = detail;
      result = error;
    });
    context.restart();
    wait_for("no answer", [&](Clock::time_point until) {
      context.run_until(until);
      return result.has_value();
    });
    const ErrorCode error = result.value_or(ErrorCode{});
    if (error == asio::error::connection_refused) {
      throw ConnectionError("connection refused (is anything listening there?)");
    }
    if (is_shortage(error.value())) throw ResourceError(error.message());
    if (error) throw ConnectionError(error.message());
    return moved;
  }

  template <class WaitUntil>
  void wait_for(std::string_view missed, WaitUntil wait_until) const {
    do {
      if (interruptible) heed_interrupts();
      if (Clock::now() >= deadline) throw TimeoutError(missed, " within ", format_duration(limit));
    } while (!wait_until(std::min(deadline, Clock::now() + std::chrono::milliseconds(100))));
  }
};

ClientSocket::ClientSocket(const Address& address, Duration limit, bool interruptible)
    : state_(std::make_unique<SocketState>()) {
  state_->interruptible = interruptible;
  set_limit(limit);
  const auto endpoints = state_->look_up(address);
  auto& socket = state_->socket;
  state_->await([&](auto done) { asio::async_connect(socket, endpoints, done); });
  ::fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
  set_tcp_options(socket);
}

ClientSocket::~ClientSocket() = default;

void ClientSocket::set_limit(Duration limit) {
  state_->limit = limit;
  state_->deadline = Clock::now() + limit;
}

Address ClientSocket::remote() const {
  SocketState::ErrorCode error;
  const auto endpoint = state_->socket.remote_endpoint(error);
  if (error) throw ConnectionError(error.message());
  return {endpoint.address().to_string(), endpoint.port()};
}

void ClientSocket::send(std::span<const std::byte> bytes) {
  const auto buffer = asio::buffer(bytes.data(), bytes.size());
  state_->await([&](auto done) { asio::async_write(state_->socket, buffer, done); });
}

size_t ClientSocket::receive_some(std::span<std::byte> into) {
  const auto buffer = asio::buffer(into.data(), into.size());
  return state_->await([&](auto done) { state_->socket.async_read_some(buffer, done); });
}

Descriptor ClientSocket::release() { return Descriptor(state_->socket.release()); }

}  // namespace towline
