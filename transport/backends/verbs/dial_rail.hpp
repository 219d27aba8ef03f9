#pragma once

#include <towline/transport/backends/verbs/rail.hpp>

namespace towline::verbs {

/// What is needed to dial one rail.
struct RailDial {
  VerbsResources& resources;
  std::shared_ptr<Rail> rail;
  /// The target's port, as its last `PortTable` showed it.
  PortState remote;
  /// Sends an offer for the rail's slot.
  std::function<void(std::string_view offer, LinkSetup::OnAnswer)> offer;
  /// One of these two runs once, on any thread. `details` is for `RailStatus`.
  std::function<void(const std::string& details)> on_connected;
  std::function<void(const Status&)> on_failure;
};

/// Makes queue pairs, connects them to the target's, and attaches them to the rail. `RailLink`
/// calls this on the rails' loop. The steps that can block run on setup threads.
void dial_rail(const std::shared_ptr<const RailDial>& dial);

}  // namespace towline::verbs
