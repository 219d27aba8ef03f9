#pragma once

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/diagnosis.hpp>

namespace towline {

struct CatalogRow {
  std::string_view name;
  BackendFactory make;
  /// What it needs of the host, and how this one stands. Null if it needs nothing.
  Findings (*examine)(const AgentOptions&);
  /// False for one that cannot keep every promise.
  bool automatic = true;
};

/// Every backend, in the order that `auto` tries them.
std::span<const CatalogRow> backend_catalog();

}  // namespace towline
