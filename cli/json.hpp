#pragma once

#include <nlohmann/json.hpp>

#include <iostream>

#include <towline/engine/pool/version_info.hpp>

// This header writes the output of `--json`. The subcommands use it on the main thread.

namespace towline {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(VersionInfo, name, version, tensors, nbytes, replicas,
                                   live_replicas, durable, tags)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NodeInfo, address, used, capacity, reclaimable, disk_used,
                                   disk_capacity, repairing, draining)

namespace cli {

using Json = nlohmann::json;

inline void print_json(const Json& value) {
  std::cout << value.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace cli
}  // namespace towline
