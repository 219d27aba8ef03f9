#pragma once

#include <atomic>
#include <deque>
#include <optional>

#include <towline/transport/backends/socket/splice_pipe.hpp>
#include <towline/transport/io/loop.hpp>
#include <towline/transport/options.hpp>

namespace towline::sockets {

/// A thread for streams. The express one carries only urgent slices, which are never spliced.
struct Lane {
  Lane(const std::string& name, bool is_express) : express(is_express), loop(name) {}

  const bool express;
  std::optional<SplicePipe> conduit;
  Loop loop;
};

/// The lanes that all of a backend's streams share. A stream stays on one.
class Lanes {
 public:
  enum class Sends : uint8_t { kCopied, kSpliced };

  Lanes(const std::string& name, const AgentOptions& options, Sends sends);

  /// How many streams a link has.
  size_t streams() const { return lanes_.size(); }
  /// Where a peer's bulk streams start, so that peers spread over the lanes.
  size_t take_turn() { return turn_++; }
  Lane& at(size_t turn, size_t stream);

  void stop();

 private:
  std::deque<Lane> lanes_;
  std::atomic<size_t> turn_ = 0;
};

}  // namespace towline::sockets
