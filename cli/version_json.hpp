#pragma once

#include <vector>

#include <towline/engine/pool/version_info.hpp>

#include "json.hpp"

namespace towline::cli {

inline Json to_json(const VersionInfo& info) {
  return {{"name", info.name},         {"version", info.version},
          {"tensors", info.tensors},   {"nbytes", info.nbytes},
          {"replicas", info.replicas}, {"live_replicas", info.live_replicas},
          {"durable", info.durable}};
}

inline void print_json_list(const std::vector<VersionInfo>& infos) {
  Json list = Json::array();
  for (const VersionInfo& info : infos) list.push_back(to_json(info));
  print_json(list);
}

}  // namespace towline::cli
