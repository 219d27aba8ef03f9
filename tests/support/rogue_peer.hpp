#pragma once

#include <fcntl.h>
#include <sys/socket.h>

#include <towline/common/codec.hpp>
#include <towline/transport/backends/socket/wire.hpp>
#include <towline/transport/control/dialer.hpp>
#include <towline/transport/control/message.hpp>

#include "support/backend_test.hpp"

namespace towline::test {

/// An initiator that has the token and speaks the protocol by hand, and so can break its rules.
class RoguePeer {
 public:
  explicit RoguePeer(const Agent& owner) {
    const Address address = Address::parse(owner.address());
    AuthenticatedSocket control = dial(address, SessionId::kNone, options_for("tcp"));
    control_ = blocking(std::move(control.socket));
    ask(MessageKind::kLink,
        Encoder().put(std::string("tcp")).put(uint32_t{0}).put(std::string()).take());
    // The first stream carries the urgent slices, and never splices.
    express_ = dial(address, control.session, options_for("tcp")).socket;
    stream_ = blocking(dial(address, control.session, options_for("tcp")).socket);
  }

  GrantId open(const std::string& name) {
    return Decoder(ask(MessageKind::kOpen, Encoder().put(std::string("tcp")).put(name).take()))
        .get<GrantId>();
  }

  /// Sends a slice and returns the answer, which is shorter than `expected` if the target hangs up.
  std::string slice(const sockets::SliceHeader& header, const std::string& data, size_t expected) {
    put(stream_, Encoder().put(header).take() + data);
    return get(stream_, expected);
  }

  /// Reads the stream to its end, and says whether that was a reset.
  bool stream_was_reset() {
    std::string bytes(kMiB, '\0');
    ssize_t got = 1;
    while (got > 0) got = ::recv(stream_.get(), bytes.data(), bytes.size(), 0);
    return got < 0 && errno == ECONNRESET;
  }

  /// These two send a control message. They return false once the target has hung up.
  bool say_header(MessageKind kind, uint32_t size) {
    return put(control_, Encoder().put(kind).put(size).put(uint64_t{1}).take());
  }
  bool say(MessageKind kind, const std::string& body) {
    return say_header(kind, body.size()) && put(control_, body);
  }

  /// Returns the body of the next control message.
  std::string hear() {
    const std::string header = get(control_, 16);
    return get(control_, Decoder(std::string_view(header).substr(4)).get<uint32_t>());
  }

 private:
  static Descriptor blocking(Descriptor socket) {
    ::fcntl(socket.get(), F_SETFL, 0);
    return socket;
  }

  static bool put(const Descriptor& socket, const std::string& bytes) {
    return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

  static std::string get(const Descriptor& socket, size_t size) {
    std::string bytes(size, '\0');
    if (size > 0) {
      bytes.resize(std::max<ssize_t>(::recv(socket.get(), bytes.data(), size, MSG_WAITALL), 0));
    }
    return bytes;
  }

  std::string ask(MessageKind kind, const std::string& body) {
    say(kind, body);
    return hear();
  }

  Descriptor control_;
  Descriptor express_;
  Descriptor stream_;
};

}  // namespace towline::test
