#include <utility>

#include <towline/transport/backends/verbs/posting_threads.hpp>

namespace towline::verbs {

PostingThreads::PostingThreads(const std::vector<std::shared_ptr<VerbsDevice>>& devices,
                               const NicLocality& locality, size_t most)
    : devices_(devices),
      locality_(locality),
      loops_(std::min(most, devices.size())),
      ports_(devices.size()) {}

PostingPort& PostingThreads::port(size_t index) {
  const std::scoped_lock lock(mutex_);
  if (stopped_) throw CancelledError("the agent is closed");
  std::unique_ptr<Loop>& loop = loops_[thread_of(index)];
  if (!loop) {
    std::vector<size_t> served;
    for (size_t port = 0; port < devices_.size(); ++port) {
      if (thread_of(port) == thread_of(index)) served.push_back(port);
    }
    loop = std::make_unique<Loop>("towline-verbs");
    loop->post([this, served = std::move(served)] { locality_.bind_thread_near(served); });
  }
  if (!ports_[index]) ports_[index] = std::make_unique<PostingPort>(*devices_[index], index, *loop);
  return *ports_[index];
}

void PostingThreads::stop() {
  if (const std::scoped_lock lock(mutex_); std::exchange(stopped_, true)) return;
  for (const auto& port : ports_) {
    if (port) port->loop.post([posting = port.get()] { posting->completions.close(); });
  }
  for (const auto& loop : loops_) {
    if (loop) loop->stop();
  }
}

}  // namespace towline::verbs
