#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include <towline/common/units.hpp>

namespace towline {

/// An agent's settings. `option_table` describes each.
struct AgentOptions {
  static constexpr int kMaxStreams = 64;

  std::string listen = "127.0.0.1:0";
  std::string advertise = {};
  std::string backend = "auto";
  std::string token = {};
  std::string token_file = {};
  Duration connect_timeout = std::chrono::seconds(10);
  Duration peer_timeout = std::chrono::seconds(10);
  Duration revoke_timeout = std::chrono::seconds(2);
  Duration rail_timeout = std::chrono::seconds(2);
  int max_peers = 4096;
  int streams = 0;
  std::string nic = {};
  int gid_index = -1;
  uint64_t max_region_size = 0;
  uint64_t max_message_size = 0;
  std::string gpu_path = "auto";

  bool allows_ipc() const {
    return gpu_path == "auto" || gpu_path == "direct" || gpu_path == "any_ipc";
  }
};

/// One setting, for the interfaces that take settings by name.
struct Option {
  std::string_view name;
  std::variant<std::string AgentOptions::*, int AgentOptions::*, uint64_t AgentOptions::*,
               Duration AgentOptions::*>
      field;
  /// Stands in for the default. Empty for a setting that only the program may choose.
  std::string_view variable;
  std::string_view help;
};

std::span<const Option> option_table();

/// Sets one option from text. Times are in seconds; sizes may have a unit.
void set_option(AgentOptions& options, std::string_view name, std::string_view value);

/// One option as text, which `set_option` takes.
std::string spell_option(const AgentOptions& options, const Option& option);

/// `options`, with the environment filling in those left at their default, and checked.
AgentOptions complete_options(AgentOptions options);

}  // namespace towline
