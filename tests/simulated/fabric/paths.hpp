#pragma once

#include "simulated/fabric/model.hpp"

// These functions say where a queue pair's packets go, and what they pass on the way. The model
// calls them under its lock: when a queue pair moves to RTR, and on the fabric's thread.

namespace towline::test::fabric {

/// Returns the port that packets from `source` to that address arrive at, or null if none does.
const Port* find_destination(const Model& model, const Port& source, const ibv_ah_attr& address);

/// Returns the queue pair that hears and answers this one, or null if packets are lost either way.
const QueuePairRecord* find_responder(Model& model, const QueuePairRecord& initiator);

/// One end of a request: a port, and the GPU that holds its bytes there, or -1 for host memory.
struct RequestEnd {
  Port& port;
  int gpu;

  bool crosses_switch() const;
  bool crosses_socket() const;
};

/// Gives `size` bytes to each resource between two ends, from the model's time `now` on, and
/// returns when the last has carried them. `hash` picks the members of bonds.
double reserve_path(RequestEnd from, RequestEnd to, uint64_t hash, uint64_t size, double now);

/// Works like `reserve_path` for one resource.
double reserve(Resource& resource, double rate, uint64_t size, double now);

}  // namespace towline::test::fabric
