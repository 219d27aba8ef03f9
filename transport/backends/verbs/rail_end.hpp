#pragma once

#include <span>

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/verbs/queue_pair.hpp>

// How a rail's two ends meet:
//
//   offer    the port's GID and its type, then an endpoint for each of the two queue pairs
//   answer   the index of the owner's port, which picks a grant's keys, then its two endpoints

namespace towline::verbs {

/// The initiator's end of a rail, while it is being set up. One thread at a time.
class RailEnd {
 public:
  /// Throws unless the port is active.
  explicit RailEnd(const std::shared_ptr<Device>& device);

  std::string offer() const;
  /// Returns the index of the owner's port.
  size_t connect(std::string_view answer, Duration patience);

  std::unique_ptr<QueuePair> take_pair(size_t which) { return std::move(pairs_.at(which)); }

 private:
  std::array<std::unique_ptr<QueuePair>, 2> pairs_;
};

/// The owner's end: queue pairs that only the peer posts to, on the port that suits the peer's
/// best. The NIC serves them, and no thread here takes part.
std::unique_ptr<TargetEndpoint> accept_rail(std::span<const std::shared_ptr<Device>> devices,
                                            const TargetEndpointSetup& setup, Duration patience);

}  // namespace towline::verbs
