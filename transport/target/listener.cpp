#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include <map>
#include <utility>

#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/control/token.hpp>
#include <towline/transport/io/acceptor.hpp>
#include <towline/transport/target/listener.hpp>

namespace towline {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using boost::system::error_code;

/// Sockets in mid-handshake.
constexpr uint64_t kMaxCallers = 1024;

/// The listener's side of one handshake.
class Caller : public std::enable_shared_from_this<Caller> {
 public:
  /// Runs once; with no socket when the handshake failed.
  using Done = std::function<void(Authenticated, bool joins)>;

  Caller(Loop& loop, Tcp::socket socket, const AgentOptions& options,
         const std::string& reader_token, Done done)
      : socket_(std::move(socket)),
        timer_(loop),
        options_(options),
        reader_token_(reader_token),
        done_(std::move(done)) {}

  void start() { take(&Caller::await_greeting); }

  void drop() {
    error_code ignored;
    socket_.close(ignored);
    finish({});
  }

 private:
  /// A step that throws hangs up, so that the dialer does not wait for its timeout.
  void take(void (Caller::*step)()) {
    if (!attempt([&] { (this->*step)(); }).ok()) drop();
  }

  auto then(void (Caller::*step)()) {
    return asio::bind_allocator(
        std::pmr::polymorphic_allocator<std::byte>(reserve()),
        [self = shared_from_this(), step](error_code error, size_t /*bytes*/) {
          self->take(error || !self->socket_.is_open() ? &Caller::drop : step);
        });
  }

  template <class Message>
  void receive(Message& message, void (Caller::*step)()) {
    asio::async_read(socket_, asio::buffer(&message, sizeof message), then(step));
  }

  template <class Message>
  void send(const Message& message, void (Caller::*step)()) {
    asio::async_write(socket_, asio::buffer(&message, sizeof message), then(step));
  }

  void await_greeting() {
    timer_.start(options_.connect_timeout, [self = shared_from_this()] { self->drop(); });
    receive(handshake_.dialer, &Caller::greet);
  }

  void greet() {
    if (!handshake_.dialer.is_towline()) {
      drop();
      return;
    }
    handshake_.listener = Greeting::fresh();
    const bool same_version = handshake_.dialer.version == kWireVersion;
    send(handshake_.listener, same_version ? &Caller::await_proof : &Caller::drop);
  }

  void await_proof() { receive(proof_, &Caller::judge); }

  void judge() {
    reader_ = !handshake_.verify(Handshake::Side::kDialer, proof_, options_.token);
    const std::string& token = reader_ ? reader_token_ : options_.token;
    if (reader_ && !handshake_.verify(Handshake::Side::kDialer, proof_, token)) {
      send(verdict_, &Caller::drop);
      return;
    }
    const SessionId session = joins() ? proof_.session : SessionId{random_value<uint64_t>() | 1U};
    verdict_ = handshake_.prove(Handshake::Side::kListener, session, token);
    send(verdict_, &Caller::admit);
  }

  void admit() {
    error_code error;
    const Tcp::endpoint remote = socket_.remote_endpoint(error);
    finish({Descriptor(socket_.release(error)),
            verdict_.session,
            {remote.address().to_string(), remote.port()},
            reader_});
  }

  void finish(Authenticated result) {
    timer_.cancel();
    if (done_) std::exchange(done_, nullptr)(std::move(result), joins());
  }

  bool joins() const { return proof_.session != SessionId::kNone; }

  Tcp::socket socket_;
  Timer timer_;
  const AgentOptions& options_;
  /// It is the listener's, which `done_` keeps alive.
  const std::string& reader_token_;
  bool reader_ = false;
  Done done_;
  Handshake handshake_{};
  Proof proof_{};
  Proof verdict_{};
};

}  // namespace

class Listener::State : public std::enable_shared_from_this<State> {
 public:
  State(Loop& loop, const AgentOptions& options, Handler handler)
      : loop_(loop),
        options_(options),
        reader_token_(derive_reader_token(options.token)),
        handler_(std::move(handler)),
        acceptor_(std::make_shared<Acceptor>(loop, Address::parse(options.listen, 0))),
        address_(options.advertise.empty()
                     ? acceptor_->address()
                     : Address::parse(options.advertise, acceptor_->address().port)) {}

  const Address& address() const { return address_; }

  /// From any thread. The handler is made here, where a failed allocation can be thrown.
  void accept() {
    std::function handler = [self = shared_from_this()](Tcp::socket socket) {
      self->screen(std::move(socket));
    };
    loop_.post([acceptor = acceptor_, handler = std::move(handler)]() mutable {
      acceptor->accept(std::move(handler));
    });
  }

  void close() {
    acceptor_->close();
    for (const auto& [turn, caller] : std::exchange(callers_, {})) caller->drop();
  }

 private:
  void screen(Tcp::socket socket) {
    // Strangers must not use up the descriptors. One with the token is done in two round trips, so
    // the oldest is the likeliest to be a stranger.
    if (callers_.size() >= std::min(kMaxCallers, descriptor_limit() / 4)) {
      std::shared_ptr(callers_.begin()->second)->drop();
    }
    const auto caller = std::make_shared<Caller>(
        loop_, std::move(socket), options_, reader_token_,
        [self = shared_from_this(), turn = ++last_turn_](Authenticated result, bool joins) {
          self->callers_.erase(turn);
          if (result.socket) self->handler_(std::move(result), joins);
        });
    callers_.emplace(last_turn_, caller);
    caller->start();
  }

  Loop& loop_;
  const AgentOptions& options_;
  const std::string reader_token_;
  Handler handler_;
  const std::shared_ptr<Acceptor> acceptor_;
  const Address address_;
  uint64_t last_turn_ = 0;
  std::map<uint64_t, std::shared_ptr<Caller>> callers_;
};

Listener::Listener(Loop& loop, const AgentOptions& options, Handler handler)
    : state_(std::make_shared<State>(loop, options, std::move(handler))) {
  state_->accept();
}

Listener::~Listener() = default;

const Address& Listener::address() const { return state_->address(); }

void Listener::close() { state_->close(); }

}  // namespace towline
