#include <algorithm>
#include <array>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/options.hpp>

namespace towline {
namespace {

using O = AgentOptions;

constexpr auto kOptions = std::to_array<Option>({
    {"listen", &O::listen, "", "HOST:PORT to accept peers on; port 0 picks a free one"},
    {"advertise", &O::advertise, "TOWLINE_ADVERTISE", "HOST or HOST:PORT that peers should dial"},
    {"backend", &O::backend, "TOWLINE_BACKEND", "auto, shm, verbs, tcp, ucx or libfabric"},
    {"token", &O::token, "TOWLINE_TOKEN", "the secret that peers share; else a per-user file"},
    {"token_file", &O::token_file, "TOWLINE_TOKEN_FILE", "a file that holds the token"},
    {"connect_timeout", &O::connect_timeout, "TOWLINE_CONNECT_TIMEOUT",
     "seconds to reach a peer and prove the token"},
    {"peer_timeout", &O::peer_timeout, "TOWLINE_PEER_TIMEOUT",
     "seconds of silence after which a peer counts as dead"},
    {"revoke_timeout", &O::revoke_timeout, "TOWLINE_REVOKE_TIMEOUT",
     "seconds that a peer has to let go of a revoked grant before it is cut off"},
    {"rail_timeout", &O::rail_timeout, "TOWLINE_RAIL_TIMEOUT",
     "verbs: seconds without an acknowledgement after which a rail counts as dead"},
    {"max_peers", &O::max_peers, "TOWLINE_MAX_PEERS", "how many peers may be connected at once"},
    {"streams", &O::streams, "TOWLINE_STREAMS",
     "threads for bulk transfers, on shm and tcp each with a socket to each peer; 0 goes by the "
     "cores"},
    {"nic", &O::nic, "TOWLINE_NIC",
     "verbs, ucx, libfabric: device names with commas, each with an optional :PORT except on "
     "libfabric; else all, but none for ucx"},
    {"gid_index", &O::gid_index, "TOWLINE_GID_INDEX", "verbs: the GID; -1 picks a routable one"},
    {"traffic_class", &O::traffic_class, "TOWLINE_TRAFFIC_CLASS",
     "verbs: the packets' class, which is 4 times the DSCP plus ECN; -1 follows the host"},
    {"service_level", &O::service_level, "TOWLINE_SERVICE_LEVEL",
     "verbs: the service level; -1 follows the host"},
    {"partition_key", &O::partition_key, "TOWLINE_PARTITION_KEY",
     "verbs: the InfiniBand partition, as 0x8001; else the first that both ports share"},
    {"max_region_size", &O::max_region_size, "TOWLINE_MAX_REGION_SIZE",
     "verbs, ucx, libfabric: the largest registration; 0 is the device's limit"},
    {"max_message_size", &O::max_message_size, "TOWLINE_MAX_MESSAGE_SIZE",
     "verbs, ucx, libfabric: the largest request; 0 is 1 MiB or the port's limit"},
    {"gpu_path", &O::gpu_path, "TOWLINE_GPU_PATH",
     "auto; direct, to insist on GPUDirect or CUDA IPC; any_ipc; no_ipc; or staged, to use "
     "neither"},
});

template <class Number>
Number parse_number(std::string_view spelled) {
  if (const auto number = to_number<Number>(trim(spelled))) return *number;
  throw InvalidArgumentError(quote(spelled), " is not a ",
                             std::is_integral_v<Number> ? "whole number" : "number of seconds");
}

void assign(std::string& field, std::string_view value) { field = value; }
void assign(int& field, std::string_view value) { field = parse_number<int>(value); }
void assign(uint64_t& field, std::string_view value) { field = parse_bytes(value); }
void assign(Duration& field, std::string_view value) {
  field = from_seconds(parse_number<double>(value));
}

void assign(AgentOptions& options, const Option& option, std::string_view value,
            std::string_view origin) {
  attempt([&] { std::visit([&](auto field) { assign(options.*field, value); }, option.field); })
      .within(origin)
      .check();
}

std::string spell(Duration field) { return text(to_seconds(field)); }
std::string spell(const auto& field) { return text(field); }

}  // namespace

std::span<const Option> option_table() { return kOptions; }

void set_option(AgentOptions& options, std::string_view name, std::string_view value) {
  const auto* option = std::ranges::find(kOptions, name, &Option::name);
  if (option == kOptions.end()) throw InvalidArgumentError("there is no option ", quote(name));
  assign(options, *option, value, name);
}

std::string spell_option(const AgentOptions& options, const Option& option) {
  return std::visit([&](auto field) { return spell(options.*field); }, option.field);
}

AgentOptions complete_options(AgentOptions options) {
  const AgentOptions defaults;
  // A token file that the program names takes precedence over the environment's token.
  const bool has_own_file = !options.token_file.empty();
  for (const Option& option : kOptions) {
    if (option.name == "token" && has_own_file) continue;
    const std::string value = environment(std::string(option.variable));
    const bool is_default =
        std::visit([&](auto field) { return options.*field == defaults.*field; }, option.field);
    if (is_default && !value.empty()) assign(options, option, value, option.variable);
  }
  if (options.streams < 0 || options.streams > O::kMaxStreams) {
    throw InvalidArgumentError("streams must be 0 to ", O::kMaxStreams, ", not ", options.streams);
  }
  if (!options.allows_ipc() && options.gpu_path != "no_ipc" && options.gpu_path != "staged") {
    throw InvalidArgumentError("gpu_path must be auto, direct, any_ipc, no_ipc or staged, not ",
                               quote(options.gpu_path));
  }
  if (options.traffic_class < -1 || options.traffic_class > 255) {
    throw InvalidArgumentError("traffic_class must be -1 to 255, not ", options.traffic_class);
  }
  if (options.service_level < -1 || options.service_level > 15) {
    throw InvalidArgumentError("service_level must be -1 to 15, not ", options.service_level);
  }
  if (options.max_peers < 1) {
    throw InvalidArgumentError("max_peers must be at least 1, not ", options.max_peers);
  }
  if (std::min({options.connect_timeout, options.peer_timeout, options.rail_timeout}) <
      std::chrono::milliseconds(10)) {
    throw InvalidArgumentError(
        "connect_timeout, peer_timeout and rail_timeout must be at least 0.01 seconds");
  }
  return options;
}

}  // namespace towline
