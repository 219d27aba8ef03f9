#pragma once

#include <functional>
#include <memory>

#include <towline/transport/control/message.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// Framed messages on an authenticated socket, in order, with heartbeats. Its state belongs to the
/// loop's thread, where the handlers run; any thread may call it. It keeps its place in the stream
/// when the heap has run out, and then hands over messages that are `truncated`.
class Channel {
 public:
  struct Handlers {
    /// An exception closes the channel.
    std::function<void(Message)> on_message;
    /// Runs once, after which both handlers are dropped.
    std::function<void(Status)> on_close;
  };

  /// The channel closes when the peer has been silent for `timeout`.
  Channel(Loop& loop, Descriptor socket, Duration timeout);

  void start(Handlers handlers);

  /// Dropped once the channel has closed. If it cannot be sent, the channel closes.
  void send(Message message);

  /// Tells the peer `goodbye`, if that can be done without waiting, and hangs up.
  void close(std::string_view goodbye);

 private:
  class ChannelState;

  Loop& loop_;
  std::shared_ptr<ChannelState> state_;
};

}  // namespace towline
