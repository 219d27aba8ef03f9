#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>

#include <towline/common/system.hpp>
#include <towline/transport/backends/socket/splice_pipe.hpp>
#include <towline/transport/io/loop.hpp>
#include <towline/transport/options.hpp>

namespace towline::sockets {

/// A lane is a thread that serves streams. The urgent lane carries only urgent slices, which are
/// never spliced.
struct Lane {
  Lane(const std::string& name, bool is_urgent_only) : urgent_only(is_urgent_only), loop(name) {}

  const bool urgent_only;
  std::optional<SplicePipe> splice_pipe;
  Loop loop;
};

/// The lanes that all of a backend's streams share. The backends `tcp` and `shm` each own one set,
/// and `StreamLink` and `StreamTargetEndpoint` place their streams on it. Any thread may use it. A
/// stream stays on one lane for life.
class Lanes {
 public:
  enum class SendMode : uint8_t { kCopied, kSpliced };

  Lanes(const std::string& name, const AgentOptions& options, SendMode sends)
      : stall_timeout_(options.peer_timeout) {
    const int bulk = options.streams > 0 ? options.streams : default_streams();
    for (int i = 0; i <= bulk; ++i) {
      Lane& lane = lanes_.emplace_back(name, i == 0);
      if (!lane.urgent_only && sends == SendMode::kSpliced) lane.splice_pipe.emplace();
    }
  }

  /// Returns the number of streams that a link has, including the urgent one.
  size_t streams() const { return lanes_.size(); }
  /// Returns a new peer's offset for `at`, so that peers spread over the bulk lanes.
  size_t next_offset() { return next_offset_++; }
  /// Returns the lane for a peer's stream. Stream 0 always gets the urgent lane.
  Lane& at(size_t offset, size_t stream) {
    return lanes_[stream == 0 ? 0 : 1 + (offset + stream) % (lanes_.size() - 1)];
  }
  /// Returns how long a busy stream may make no progress before it fails.
  Duration stall_timeout() const { return stall_timeout_; }

  void stop() {
    for (Lane& lane : lanes_) lane.loop.stop();
  }

 private:
  /// Each stream is limited by the one core that copies for it. It also takes a descriptor for each
  /// peer, so there are more than four only where descriptors are plenty.
  static int default_streams() {
    return static_cast<int>(
        std::min<uint64_t>(copying_cores(), std::max<uint64_t>(4, descriptor_limit() / 1024)));
  }

  const Duration stall_timeout_;
  std::deque<Lane> lanes_;
  std::atomic<size_t> next_offset_ = 0;
};

}  // namespace towline::sockets
