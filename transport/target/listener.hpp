#pragma once

#include <functional>
#include <memory>

#include <towline/transport/control/dialer.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline {

/// Accepts sockets, and passes on those that prove the token in time. It belongs to its loop's
/// thread, but for the constructor and `address`.
class Listener {
 public:
  /// `joins` is true for a data stream of an existing session.
  using Handler = std::function<void(Authenticated, bool joins)>;

  /// Binds `options.listen`, or throws. `options` must outlive the loop's threads.
  Listener(Loop& loop, const AgentOptions& options, Handler handler);
  ~Listener();

  /// What peers should dial.
  const Address& address() const;

  /// Also drops the sockets that are in mid-handshake.
  void close();

 private:
  class State;

  std::shared_ptr<State> state_;
};

}  // namespace towline
