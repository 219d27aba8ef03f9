#pragma once

#include <nlohmann/json.hpp>

#include <iostream>

namespace towline::cli {

using Json = nlohmann::json;

inline void print_json(const Json& value) {
  std::cout << value.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace towline::cli
