#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/control/channel.hpp>

namespace towline {
namespace {

// Silence is counted in ticks and not in time, so a process that was itself paused does not blame
// its peer.
constexpr int kTicksUntilTimeout = 5;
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

class Channel::ChannelState : public std::enable_shared_from_this<ChannelState> {
 public:
  ChannelState(Loop& loop, Descriptor socket, Duration timeout)
      : socket_(loop, std::move(socket)), timer_(loop), timeout_(timeout) {}

  void start(Handlers handlers) {
    handlers_ = std::move(handlers);
    tick();
    receive();
  }

  /// Runs `step`, and closes the channel if it throws. A step that throws has lost a message or a
  /// wake-up, for which someone would wait for ever.
  template <class Action>
  void or_close(const Action& step) {
    if (const Status status = attempt(step); !status.ok()) close(status, status.message());
  }

  void send(Message message) {
    if (!socket_.is_open()) return;
    if (queued_bytes_ - sent_ > Message::kMaxQueued) {
      close(lost("left over ", format_bytes(Message::kMaxQueued), " of messages unread"), {});
      return;
    }
    const FrameHeader header{message.kind, static_cast<uint32_t>(message.body.size()), message.id};
    outgoing_.push_back({header, std::move(message.body)});
    queued_bytes_ += sizeof(Frame) + header.size;
    flush();
  }

  void close(const Status& why, const std::string& goodbye) {
    if (!socket_.is_open()) return;
    const Handlers handlers = std::exchange(handlers_, {});
    if (!goodbye.empty()) {
      static_cast<void>(attempt([&] { send({MessageKind::kGoodbye, 0, goodbye}); }));
    }
    socket_.close();
    timer_.cancel();
    if (handlers.on_close) handlers.on_close(why);
  }

 private:
  struct Frame {
    FrameHeader header;
    std::string body;
  };

  void tick() {
    if (!socket_.is_open()) return;
    if (++silent_ticks_ > kTicksUntilTimeout) {
      const std::string silence = text("was silent for ", format_duration(timeout_));
      close(lost(silence, " (frozen, or cut off)"), text("this side ", silence));
      return;
    }
    if (silent_ticks_ > 1) send({MessageKind::kPing});
    if (!socket_.is_open()) return;
    timer_.start(timeout_ / kTicksUntilTimeout,
                 [self = shared_from_this()] { self->or_close([&] { self->tick(); }); });
  }

  ssize_t send_rest_of(Frame& frame) {
    const size_t of_header = std::min(sent_, sizeof frame.header);
    const size_t of_body = sent_ - of_header;
    std::array<iovec, 2> parts{
        {{reinterpret_cast<char*>(&frame.header) + of_header, sizeof frame.header - of_header},
         {frame.body.data() + of_body, frame.body.size() - of_body}}};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    return ::sendmsg(socket_.descriptor(), &message, MSG_NOSIGNAL);
  }

  void flush() {
    while (!outgoing_.empty()) {
      Frame& first = outgoing_.front();
      const ssize_t put = send_rest_of(first);
      if (put < 0 && errno == EAGAIN) {
        socket_.when_writable([self = shared_from_this()] {
          // The peer is reading, and our pings are queued behind this frame.
          self->silent_ticks_ = 0;
          self->or_close([&] { self->flush(); });
        });
        return;
      }
      if (put >= 0) {
        sent_ += put;
        if (sent_ < sizeof first.header + first.body.size()) continue;
        queued_bytes_ -= sizeof(Frame) + first.body.size();
        sent_ = 0;
        outgoing_.pop_front();
      } else if (errno == EPIPE || errno == ECONNRESET) {
        break;  // `receive` finds that the peer has hung up, after any goodbye that explains it.
      } else if (errno != EINTR) {
        close(socket_failure(errno), {});
        break;
      }
    }
    outgoing_.clear();
    queued_bytes_ = sent_ = 0;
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
      try {
        deliver({chunk.data(), static_cast<size_t>(got)});
      } catch (const Error& error) {
        close(lost("broke the protocol: ", error.what()), error.what());
      }
    }
    socket_.when_readable(
        [self = shared_from_this()] { self->or_close([&] { self->receive(); }); });
  }

  void deliver(std::string_view bytes) {
    const auto take_until = [&](size_t end) {
      const std::string_view part = bytes.substr(0, end - received_);
      bytes.remove_prefix(part.size());
      received_ += part.size();
      return part;
    };
    while (socket_.is_open() && !bytes.empty()) {
      if (const size_t at = received_; at < header_.size()) {
        std::ranges::copy(take_until(header_.size()), header_.begin() + at);
        if (received_ < header_.size()) return;
      }
      const auto header = decode<FrameHeader>({header_.data(), header_.size()});
      Message::check_size(header.size).check();
      add_to_body(take_until(sizeof header + header.size));
      if (received_ < sizeof header + header.size) return;
      received_ = 0;
      incoming_.kind = header.kind;
      incoming_.id = header.id;
      dispatch(std::exchange(incoming_, {}));
    }
  }

  void add_to_body(std::string_view part) {
    if (incoming_.truncated) return;
    std::string& body = incoming_.body;
    try {
      body.append(part);
    } catch (const std::bad_alloc&) {
      // A string holds this many bytes without the heap.
      constexpr size_t kKept = sizeof(uint64_t);
      body.resize(std::min(body.size(), kKept));
      body.append(part.substr(0, kKept - body.size()));
      incoming_.truncated = true;
    }
  }

  void dispatch(Message message) {
    if (message.kind == MessageKind::kPing) {
      send({MessageKind::kPong});
    } else if (message.kind == MessageKind::kGoodbye) {
      close(lost("hung up: ", message.truncated ? "its reason is lost" : printable(message.body)),
            {});
    } else if (message.kind != MessageKind::kPong) {
      handlers_.on_message(std::move(message));
    }
  }

  Watch socket_;
  Timer timer_;
  Duration timeout_;
  Handlers handlers_;
  int silent_ticks_ = 0;
  /// The header and the body of the frame that is arriving, and how many of its bytes have arrived.
  std::array<char, sizeof(FrameHeader)> header_{};
  Message incoming_;
  size_t received_ = 0;
  /// The frames that wait to be sent, the memory that they take, and how many bytes of the first
  /// have been sent.
  std::pmr::deque<Frame> outgoing_{reserve()};
  size_t queued_bytes_ = 0;
  size_t sent_ = 0;
};

Channel::Channel(Loop& loop, Descriptor socket, Duration timeout)
    : loop_(loop), state_(std::make_shared<ChannelState>(loop, std::move(socket), timeout)) {}

void Channel::start(Handlers handlers) {
  loop_.post([state = state_, handlers = std::move(handlers)]() mutable {
    state->or_close([&] { state->start(std::move(handlers)); });
  });
}

void Channel::send(Message message) {
  loop_.post([state = state_, message = std::move(message)]() mutable {
    state->or_close([&] { state->send(std::move(message)); });
  });
}

void Channel::close(std::string_view goodbye) {
  loop_.post([state = state_, why = Status(Code::kCancelled, goodbye)] {
    state->close(why, why.message());
  });
}

}  // namespace towline
