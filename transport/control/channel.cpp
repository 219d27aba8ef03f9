#include <sys/socket.h>

#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/control/channel.hpp>

namespace towline {
namespace {

// Silence is counted in ticks, not time, so a process that was itself paused blames no one.
constexpr int kTicksOfPatience = 5;
constexpr size_t kReadSize = 64 * kKiB;

template <class... Parts>
Status lost(const Parts&... how) {
  return Status::of(Code::kConnection, "the peer ", how...);
}

Status socket_failure(int reason) {
  if (!is_shortage(reason)) return lost("is unreachable: ", errno_text(reason));
  return Status::of(Code::kResource, "the control socket failed: ", errno_text(reason));
}

}  // namespace

class Channel::State : public std::enable_shared_from_this<State> {
 public:
  State(Loop& loop, Descriptor socket, Duration patience)
      : socket_(loop, std::move(socket)), timer_(loop), patience_(patience) {}

  void start(Handlers handlers) {
    handlers_ = std::move(handlers);
    tick();
    receive();
  }

  /// Runs one of the channel's steps. One that throws has lost a message or a wake-up, for which
  /// someone would wait for ever, so the channel closes.
  template <class Step>
  void or_close(const Step& step) {
    if (const Status status = attempt(step); !status.ok()) close(status, status.message());
  }

  void send(const Message& message) {
    if (!socket_.is_open()) return;
    if (outgoing_.size() - sent_ > Message::kMaxQueued) {
      close(lost("left over ", format_bytes(Message::kMaxQueued), " of messages unread"), {});
      return;
    }
    if (sent_ > outgoing_.size() / 2) outgoing_.erase(0, std::exchange(sent_, 0));
    const FrameHeader header{message.kind, static_cast<uint32_t>(message.body.size()), message.id};
    // First, so that a failed allocation leaves no half of a frame.
    outgoing_.reserve(outgoing_.size() + sizeof header + message.body.size());
    outgoing_.append(reinterpret_cast<const char*>(&header), sizeof header).append(message.body);
    flush();
  }

  void close(const Status& why, const std::string& farewell) {
    if (!socket_.is_open()) return;
    const Handlers handlers = std::exchange(handlers_, {});
    if (!farewell.empty()) {
      static_cast<void>(attempt([&] { send({MessageKind::kGoodbye, 0, farewell}); }));
    }
    socket_.close();
    timer_.cancel();
    if (handlers.on_close) handlers.on_close(why);
  }

 private:
  void tick() {
    if (!socket_.is_open()) return;
    if (++silent_ticks_ > kTicksOfPatience) {
      const std::string silence = text("was silent for ", format_duration(patience_));
      close(lost(silence, " (frozen, or cut off)"), text("this side ", silence));
      return;
    }
    if (silent_ticks_ > 1) send({MessageKind::kPing});
    if (!socket_.is_open()) return;
    timer_.start(patience_ / kTicksOfPatience,
                 [self = shared_from_this()] { self->or_close([&] { self->tick(); }); });
  }

  void flush() {
    while (sent_ < outgoing_.size()) {
      const ssize_t put = ::send(socket_.descriptor(), outgoing_.data() + sent_,
                                 outgoing_.size() - sent_, MSG_NOSIGNAL);
      if (put < 0 && errno == EAGAIN) {
        socket_.when_writable([self = shared_from_this()] {
          self->silent_ticks_ = 0;  // The peer is reading, and our pings are stuck behind this.
          self->or_close([&] { self->flush(); });
        });
        return;
      }
      if (put >= 0) {
        sent_ += put;
      } else if (errno == EPIPE || errno == ECONNRESET) {
        break;  // `receive` finds that the peer has hung up, after any goodbye that explains it.
      } else if (errno != EINTR) {
        close(socket_failure(errno), {});
        break;
      }
    }
    std::string().swap(outgoing_);
    sent_ = 0;
  }

  void receive() {
    std::array<char, kReadSize> chunk;
    const ssize_t got = ::recv(socket_.descriptor(), chunk.data(), chunk.size(), 0);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) {
      const bool hung_up = got == 0 || errno == ECONNRESET;
      close(hung_up ? lost("closed the connection (did it exit?)") : socket_failure(errno), {});
      return;
    }
    if (got > 0) {
      silent_ticks_ = 0;
      incoming_.append(chunk.data(), got);
      try {
        deliver();
      } catch (const Error& error) {
        close(lost("broke the protocol: ", error.what()), error.what());
      }
    }
    socket_.when_readable(
        [self = shared_from_this()] { self->or_close([&] { self->receive(); }); });
  }

  void deliver() {
    std::string_view rest = incoming_;
    while (socket_.is_open() && rest.size() >= sizeof(FrameHeader)) {
      const auto header = Decoder(rest).get<FrameHeader>();
      Message::check_size(header.size).check();
      if (rest.size() < sizeof header + header.size) break;
      dispatch({header.kind, header.id, std::string(rest.substr(sizeof header, header.size))});
      rest.remove_prefix(sizeof header + header.size);
    }
    if (rest.size() != incoming_.size()) incoming_ = std::string(rest);
  }

  void dispatch(Message message) {
    if (message.kind == MessageKind::kPing) {
      send({MessageKind::kPong});
    } else if (message.kind == MessageKind::kGoodbye) {
      close(lost("hung up: ", printable(message.body)), {});
    } else if (message.kind != MessageKind::kPong) {
      handlers_.on_message(std::move(message));
    }
  }

  Watch socket_;
  Timer timer_;
  Duration patience_;
  Handlers handlers_;
  int silent_ticks_ = 0;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;
};

Channel::Channel(Loop& loop, Descriptor socket, Duration patience)
    : loop_(loop), state_(std::make_shared<State>(loop, std::move(socket), patience)) {}

void Channel::start(Handlers handlers) {
  loop_.post([state = state_, handlers = std::move(handlers)]() mutable {
    state->or_close([&] { state->start(std::move(handlers)); });
  });
}

void Channel::send(Message message) {
  loop_.post([state = state_, message = std::move(message)] {
    state->or_close([&] { state->send(message); });
  });
}

void Channel::close(std::string_view farewell) {
  loop_.post([state = state_, why = Status(Code::kCancelled, farewell)] {
    state->close(why, why.message());
  });
}

}  // namespace towline
