#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline {

/// Describes one backend. `Runtime` makes backends from these rows and `diagnose_host` runs their
/// checks, on any thread.
struct CatalogRow {
  std::string_view name;
  BackendFactory make;
  /// Checks this host for what the backend needs. It is null if the backend needs nothing.
  Findings (*check_host)(const AgentOptions&);
  /// False if `auto` must never choose the backend, because it cannot keep every promise.
  bool automatic = true;
  /// True if `Backend::accept` can wait for the network, and so must not occupy a worker.
  bool accept_blocks = false;
};

/// Returns every backend, in the order that `auto` tries them.
std::span<const CatalogRow> backend_catalog();

}  // namespace towline
