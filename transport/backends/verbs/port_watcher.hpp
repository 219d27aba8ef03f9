#pragma once

#include <list>

#include <towline/transport/backends/verbs/device.hpp>
#include <towline/transport/io/loop.hpp>

namespace towline::verbs {

/// Reads the devices' asynchronous events, and has each port read its state again when it goes down
/// or up, or its GIDs, LID or partitions change. `VerbsResources` owns it, and it runs on the
/// rails' loop.
class PortWatcher {
 public:
  /// `on_change` runs on `loop` after the ports have been read again.
  PortWatcher(Loop& loop, const std::vector<std::shared_ptr<VerbsDevice>>& ports, Task on_change);

  /// Starts and stops the watch, from any thread. The loop cannot stop between the two calls.
  void start();
  void stop();

 private:
  struct WatchedContext {
    ibv_context* context;
    Watch watch;
  };

  void await(WatchedContext& watched);
  /// Returns true if any event concerned a port.
  bool read_events(ibv_context* context);

  Loop& loop_;
  const std::vector<std::shared_ptr<VerbsDevice>>& ports_;
  const Task on_change_;
  std::list<WatchedContext> contexts_;
};

}  // namespace towline::verbs
