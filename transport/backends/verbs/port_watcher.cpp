#include <algorithm>
#include <bitset>

#include <towline/common/debug.hpp>
#include <towline/transport/backends/verbs/port_watcher.hpp>

namespace towline::verbs {

PortWatcher::PortWatcher(Loop& loop, const std::vector<std::shared_ptr<VerbsDevice>>& ports,
                         Task on_change)
    : loop_(loop), ports_(ports), on_change_(std::move(on_change)) {
  for (const auto& port : ports) {
    ibv_context* context = port->context();
    if (std::ranges::find(contexts_, context, &WatchedContext::context) != contexts_.end())
      continue;
    contexts_.push_back({context, Watch(loop, port->duplicate(context->async_fd))});
  }
}

void PortWatcher::start() {
  loop_.post([this] {
    for (WatchedContext& watched : contexts_) await(watched);
  });
}

void PortWatcher::stop() {
  loop_.post([this] {
    for (WatchedContext& watched : contexts_) watched.watch.close();
  });
}

void PortWatcher::await(WatchedContext& watched) {
  watched.watch.when_readable([this, &watched] {
    bool changed = true;
    const Status read = attempt([&] { changed = read_events(watched.context); });
    // The descriptor of a device that has been removed is always readable.
    if (read.code() != Code::kConnection) await(watched);
    if (changed) on_change_();
  });
}

bool PortWatcher::read_events(ibv_context* context) {
  std::bitset<256> changed;
  ibv_async_event event{};
  while (ibv().get_async_event(context, &event) == 0) {
    switch (event.event_type) {
      case IBV_EVENT_PORT_ACTIVE:
      case IBV_EVENT_PORT_ERR:
      case IBV_EVENT_LID_CHANGE:
      case IBV_EVENT_PKEY_CHANGE:
      case IBV_EVENT_SM_CHANGE:
      case IBV_EVENT_CLIENT_REREGISTER:
      case IBV_EVENT_GID_CHANGE:
        changed.set(static_cast<uint8_t>(event.element.port_num));
        break;
      case IBV_EVENT_DEVICE_FATAL:
        changed.set();
        break;
      default:  // A queue pair's errors also show as completions, at the initiator.
        break;
    }
    // An event left unacknowledged would hang the destruction of the queue pair that it names.
    ibv().ack_async_event(&event);
  }
  const bool is_gone = errno == EIO;
  for (const auto& port : ports_) {
    if (port->context() != context || !(is_gone || changed[port->state()->number])) continue;
    port->refresh();
    const auto state = port->state();
    TOWLINE_DEBUG("port event: ", state->describe(), state->works() ? "" : ": ", state->problem);
  }
  if (is_gone) throw ConnectionError("the device has been removed");
  return changed.any();
}

}  // namespace towline::verbs
