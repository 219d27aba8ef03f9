#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>

#include <towline/common/units.hpp>

namespace towline {

/// The settings of an agent. `option_table` describes each of them.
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
  int traffic_class = -1;
  int service_level = -1;
  std::string partition_key = {};

  bool allows_ipc() const {
    return gpu_path == "auto" || gpu_path == "direct" || gpu_path == "any_ipc";
  }
};

/// The description of one setting, for the interfaces that take settings by name.
struct Option {
  std::string_view name;
  std::variant<std::string AgentOptions::*, int AgentOptions::*, uint64_t AgentOptions::*,
               Duration AgentOptions::*>
      field;
  /// The environment variable that replaces the default. It is empty for a setting that only the
  /// program may choose.
  std::string_view variable;
  std::string_view help;
};

std::span<const Option> option_table();

/// Sets one option from text. Times are in seconds, and sizes may have a unit.
void set_option(AgentOptions& options, std::string_view name, std::string_view value);

/// Returns one option as text, in the form that `set_option` accepts.
std::string spell_option(const AgentOptions& options, const Option& option);

/// Fills in from the environment the options that were left at their default, checks them all, and
/// returns the result.
AgentOptions complete_options(AgentOptions options);

}  // namespace towline
