#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/backends/libfabric/endpoint.hpp>
#include <towline/transport/backends/libfabric/poll_timer.hpp>
#include <towline/transport/backends/libfabric/resources.hpp>
#include <towline/transport/backends/libfabric/wire.hpp>

namespace towline::libfabric {

/// The target's endpoints for one peer, with one on each device. They post nothing, and are polled
/// only while the peer rings its doorbell. `Backend::accept` makes the responder, and it then
/// belongs to the backend's loop.
class FabricResponder : public std::enable_shared_from_this<FabricResponder> {
 public:
  FabricResponder(FabricResources& resources, const TargetEndpointSetup& setup);

  FabricAnswer answer() const;
  /// Starts to listen to the peer's doorbell.
  void listen(Descriptor doorbell);
  /// Closes the endpoints, after which the peer reaches no memory.
  void close();

 private:
  void hear_doorbell();
  void poll();
  /// Runs `step` unless the responder is closed, and ends the session if it throws.
  template <class Step>
  void guarded(const Step& step);

  FabricResources& resources_;
  const std::function<void(Status)> on_failure_;
  std::deque<FabricEndpoint> endpoints_;
  std::optional<Watch> doorbell_;
  PollTimer polls_;
};

}  // namespace towline::libfabric
