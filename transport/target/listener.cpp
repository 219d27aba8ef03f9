#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include <utility>

#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/control/token.hpp>
#include <towline/transport/target/listener.hpp>

namespace towline {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using boost::system::error_code;

/// The limit on sockets that are in mid-handshake.
constexpr uint64_t kMaxHandshakes = 1024;

}  // namespace

/// The listener's side of one handshake.
class Listener::IncomingHandshake : public std::enable_shared_from_this<IncomingHandshake> {
 public:
  /// `number` is the handshake's key in the listener's `handshakes_`.
  IncomingHandshake(std::shared_ptr<Listener> listener, uint64_t number, Tcp::socket socket)
      : listener_(std::move(listener)), number_(number), socket_(std::move(socket)) {}

  void start() { take(&IncomingHandshake::await_greeting); }

  void drop() {
    error_code ignored;
    socket_.close(ignored);
    finish({});
  }

 private:
  /// Runs a step, and hangs up if it throws, so that the dialer does not wait for its timeout.
  void take(void (IncomingHandshake::*step)()) {
    if (!attempt([&] { (this->*step)(); }).ok()) drop();
  }

  auto then(void (IncomingHandshake::*step)()) {
    return asio::bind_allocator(
        std::pmr::polymorphic_allocator<std::byte>(reserve()),
        [self = shared_from_this(), step](error_code error, size_t /*bytes*/) {
          self->take(error || !self->socket_.is_open() ? &IncomingHandshake::drop : step);
        });
  }

  template <class Message>
  void receive(Message& message, void (IncomingHandshake::*step)()) {
    asio::async_read(socket_, asio::buffer(&message, sizeof message), then(step));
  }

  template <class Message>
  void send(const Message& message, void (IncomingHandshake::*step)()) {
    asio::async_write(socket_, asio::buffer(&message, sizeof message), then(step));
  }

  void await_greeting() {
    timer_.start(options_.connect_timeout, [self = shared_from_this()] { self->drop(); });
    receive(handshake_.dialer, &IncomingHandshake::greet);
  }

  void greet() {
    if (!handshake_.dialer.is_towline()) {
      drop();
      return;
    }
    handshake_.listener = Greeting::fresh();
    const bool same_version = handshake_.dialer.version == kWireVersion;
    send(handshake_.listener,
         same_version ? &IncomingHandshake::await_proof : &IncomingHandshake::drop);
  }

  void await_proof() { receive(proof_, &IncomingHandshake::check_proof); }

  void check_proof() {
    reader_ = !handshake_.verify(HandshakeSide::kDialer, proof_, options_.token);
    const std::string& token = reader_ ? listener_->reader_token_ : options_.token;
    if (reader_ && !handshake_.verify(HandshakeSide::kDialer, proof_, token)) {
      send(reply_, &IncomingHandshake::drop);
      return;
    }
    const SessionId session = joins() ? proof_.session : SessionId{random_value<uint64_t>() | 1U};
    reply_ = handshake_.prove(HandshakeSide::kListener, session, token);
    send(reply_, &IncomingHandshake::admit);
  }

  void admit() {
    error_code error;
    const Tcp::endpoint remote = socket_.remote_endpoint(error);
    finish({Descriptor(socket_.release(error)),
            reply_.session,
            {remote.address().to_string(), remote.port()},
            reader_});
  }

  /// Ends the handshake, unless it has ended already. `result` has no socket if it failed.
  void finish(AuthenticatedSocket result) {
    timer_.cancel();
    const std::shared_ptr<Listener> listener = std::exchange(listener_, nullptr);
    if (!listener) return;
    listener->handshakes_.erase(number_);
    if (result.socket) listener->handler_(std::move(result), joins());
  }

  bool joins() const { return proof_.session != SessionId::kNone; }

  /// The listener is null once the handshake has ended.
  std::shared_ptr<Listener> listener_;
  const AgentOptions& options_ = listener_->options_;
  const uint64_t number_;
  Tcp::socket socket_;
  Timer timer_{listener_->loop_};
  bool reader_ = false;
  Handshake handshake_{};
  Proof proof_{};
  Proof reply_{};
};

Listener::Listener(Loop& loop, const AgentOptions& options, Handler handler)
    : loop_(loop),
      options_(options),
      reader_token_(derive_reader_token(options.token)),
      handler_(std::move(handler)),
      acceptor_(std::make_shared<Acceptor>(loop, Address::parse(options.listen, 0))),
      address_(options.advertise.empty()
                   ? acceptor_->address()
                   : Address::parse(options.advertise, acceptor_->address().port)) {}

void Listener::start() {
  // The handler is made here, where a failed allocation can be thrown.
  std::function handler = [self = shared_from_this()](Tcp::socket socket) {
    self->start_handshake(std::move(socket));
  };
  loop_.post([acceptor = acceptor_, handler = std::move(handler)]() mutable {
    acceptor->accept(std::move(handler));
  });
}

void Listener::close() {
  acceptor_->close();
  for (const auto& [number, handshake] : std::exchange(handshakes_, {})) handshake->drop();
}

void Listener::start_handshake(Tcp::socket socket) {
  // Strangers must not use up the descriptors. A dialer with the token is done in two round trips,
  // so the oldest handshake is the likeliest to be a stranger's.
  if (handshakes_.size() >= std::min(kMaxHandshakes, descriptor_limit() / 4)) {
    std::shared_ptr(handshakes_.begin()->second)->drop();
  }
  const auto handshake =
      std::make_shared<IncomingHandshake>(shared_from_this(), ++last_number_, std::move(socket));
  handshakes_.emplace(last_number_, handshake);
  handshake->start();
}

}  // namespace towline
