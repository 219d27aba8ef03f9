#include <sched.h>

#include <algorithm>

#include <towline/transport/backends/socket/lanes.hpp>

namespace towline::sockets {
namespace {

/// One stream is bound by the one core that copies for it; past four, memory is the bound.
int default_streams() {
  cpu_set_t usable;
  if (::sched_getaffinity(0, sizeof usable, &usable) != 0) return 2;
  return std::clamp(CPU_COUNT(&usable), 1, 4);
}

}  // namespace

Lanes::Lanes(const std::string& name, const AgentOptions& options, Sends sends) {
  const int bulk = options.streams > 0 ? options.streams : default_streams();
  for (int i = 0; i <= bulk; ++i) {
    Lane& lane = lanes_.emplace_back(name, i == 0);
    if (!lane.express && sends == Sends::kSpliced) lane.conduit.emplace();
  }
}

Lane& Lanes::at(size_t turn, size_t stream) {
  return lanes_[stream == 0 ? 0 : 1 + (turn + stream) % (lanes_.size() - 1)];
}

void Lanes::stop() {
  for (Lane& lane : lanes_) lane.loop.stop();
}

}  // namespace towline::sockets
