#pragma once

#include <functional>
#include <memory>

#include <towline/transport/control/message.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// A channel sends and receives framed messages in order on an authenticated socket, and exchanges
/// heartbeats. The initiator's Connection and the target's Session each own one. Any thread may
/// call it. Its state belongs to the loop's thread (the control thread), where the handlers run.
///
/// When the heap has run out, the channel keeps its place in the stream, and delivers messages that
/// are marked `truncated`.
class Channel {
 public:
  struct Handlers {
    /// Receives each message but heartbeats and goodbyes. An exception from it closes the channel.
    std::function<void(Message)> on_message;
    /// Runs once, when the channel closes. Both handlers are then dropped.
    std::function<void(Status)> on_close;
  };

  /// The channel closes when the peer has been silent for `timeout`.
  Channel(Loop& loop, Descriptor socket, Duration timeout);

  void start(Handlers handlers);

  /// Queues a message. The message is dropped if the channel has closed. If it cannot be sent, the
  /// channel closes.
  void send(Message message);

  /// Sends `goodbye` to the peer, if that can be done without waiting, and hangs up.
  void close(std::string_view goodbye);

 private:
  class ChannelState;

  Loop& loop_;
  std::shared_ptr<ChannelState> state_;
};

}  // namespace towline
