#pragma once

#include <iostream>

#include <towline/engine/pool/version_info.hpp>
#include <towline/transport/io/address.hpp>
#include <towline/transport/options.hpp>

// `serve` and `bench` both listen for peers, and share these helpers. They call them on the main
// thread.

namespace towline::cli {

inline AgentOptions with_default_port(AgentOptions options) {
  options.listen = Address::parse(options.listen, kDefaultPoolPort).str();
  return options;
}

inline void announce(std::string_view what, const std::string& address) {
  std::cout << what << " on " << address << '\n' << std::flush;
}

}  // namespace towline::cli
