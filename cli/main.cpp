#include <CLI/CLI.hpp>

#include <algorithm>
#include <iostream>

#include <towline/common/error.hpp>
#include <towline/common/log.hpp>
#include <towline/common/system.hpp>
#include <towline/engine/pool/version_info.hpp>

#include "commands.hpp"
#include "stop_signals.hpp"

namespace towline::cli {
namespace {

constexpr int kUsageError = 2;

class CommandLine {
 public:
  CommandLine() {
    arguments_.pool = arguments_.agent.listen = text("127.0.0.1:", kDefaultPoolPort);
    // The variable is read here and not by CLI11. CLI11 would apply it once for each of the other
    // subcommands too, and so overwrite this subcommand's `--pool`.
    if (std::string pool = environment("TOWLINE_POOL"); !pool.empty())
      arguments_.pool = std::move(pool);
    app_.set_version_flag("--version", "towline " TOWLINE_VERSION);
    app_.require_subcommand(1);
    app_.footer("Peers share a secret: TOWLINE_TOKEN, or a per-user file made on first use.");

    add_serve();
    add_pool_commands();
    add_tools();
  }

  int run(int count, char** words) {
    if (count > 0) arguments_.program = words[0];
    try {
      app_.parse(count, words);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kUsageError;
    } catch (const InvalidArgumentError& error) {
      warn(error.what());
      return kUsageError;
    }
    if (!std::cout.flush()) throw ResourceError("cannot write to standard output");
    return 0;
  }

 private:
  void add_serve() {
    CLI::App* command = add("serve", "Run a node of a pool", serve);
    add_value(*command, "checkpoints", "NAME=PATH", arguments_.checkpoints,
              "Checkpoints to start with, as for push");
    add_variant(*command, "Read this variant of the weights, such as fp16");
    add_size(*command, "--capacity", arguments_.capacity,
             "The most to hold in memory; by default 80% of it");
    add_value(*command, "--data-dir", "PATH", arguments_.data_dir,
              "The folder that keeps the node's state through a restart, or `none`; by "
              "default one under $XDG_STATE_HOME/towline");
    add_size(
        *command, "--disk-capacity", arguments_.disk_capacity,
        "The most to hold there; by default the capacity, or half the free space if that is less");
    add_value(*command, "--join", "ADDRESS", arguments_.join,
              "The pool to join, as for --pool; by default it begins one");
    add_value(*command, "--metrics", "HOST:PORT", arguments_.metrics,
              "Answer HTTP there, at /metrics and /health, with no token");
    command
        ->add_option_function<double>(
            "--drain-timeout",
            [this](double seconds) { arguments_.drain_timeout = from_seconds(seconds); },
            "How long a stop waits for the node to fall out of use; by default 20")
        ->type_name("SECONDS");
    add_agent_options(*command, true);
  }

  void add_pool_commands() {
    CLI::App* command = add_client("push", "Publish a checkpoint as a name's newest version", push);
    add_name(*command);
    command
        ->add_option("path", arguments_.path,
                     "A safetensors file, index or folder, or a hub id as OWNER/NAME[/SUBFOLDER]")
        ->required();
    add_variant(*command, "Read this variant of the weights, such as fp16");
    add_count(*command, "--replicas", arguments_.replicas,
              "How many nodes hold each byte; by default 1, and a second while there is room");
    command->add_flag("--durable", arguments_.durable,
                      "Return once the version would survive a power cut");
    add_count(*command, "--keep", arguments_.keep,
              "Remove all but this many of the newest versions");

    command = add_client("pull", "Save a version as a folder that from_pretrained opens", pull);
    add_name(*command);
    command->add_option("-o,--output", arguments_.path, "A folder, or a .safetensors file")
        ->required();
    add_count(*command, "--version", arguments_.version, "The version; by default the newest");
    add_size(*command, "--max-shard-size", arguments_.max_shard_size, "Write shards of this size");
    add_variant(*command, "Name the weights as this variant, such as fp16");

    command = add_client("ls", "List the pool's versions, and which are short of replicas", list);
    CLI::Option* name = command->add_option_function<std::string>(
        "name", [this](const std::string& value) { arguments_.shown = value; },
        "Show this name's ages and pins, and a version's files and tensors");
    add_count(*command, "--version", arguments_.version, "That version; by default the newest");
    command->get_option("--version")->needs(name);
    command->add_flag("--nodes", arguments_.nodes, "List its nodes instead")->excludes(name);

    command = add_client("rm", "Remove a name, or one version of it", remove);
    add_name(*command);
    add_count(*command, "--version", arguments_.version, "The version; by default all");

    command = add("reader-token", "Print a token that can read the pool, and not publish or remove",
                  print_reader_token);
    add_agent_options(*command, false);
  }

  void add_tools() {
    CLI::App* command = add("doctor", "Check this host, and say how to mend what is wrong", doctor);
    command->add_option("address", arguments_.peer,
                        "Also try the path to the agent or node at HOST:PORT");
    command->add_flag("--json", arguments_.json, "Print JSON");
    add_agent_options(*command, false);

    command = add("bench", "Measure the path between two hosts: listen on one, dial from the other",
                  bench);
    CLI::Option* peer = command->add_option("address", arguments_.peer,
                                            "The HOST:PORT to dial; with none, it listens");
    add_size(*command, "--size", arguments_.size,
             "What the listener offers; by default 256 MiB, or that for each GPU");
    command->add_option("--gpu", arguments_.gpu,
                        "Keep this side's bytes on GPUs: all, or numbers such as 0,1");
    command->add_flag("--json", arguments_.json, "Print JSON")->needs(peer);
    add_agent_options(*command, true);
    for (const char* flag : {"--size", "--listen", "--advertise"})
      peer->excludes(command->get_option(flag));
  }

  CLI::App* add(const char* name, const char* help, void (*command)(const Arguments&)) {
    return app_.add_subcommand(name, help)->callback([this, command] { command(arguments_); });
  }

  CLI::App* add_client(const char* name, const char* help, void (*command)(const Arguments&)) {
    CLI::App* client = add(name, help, command);
    client->add_option("--pool", arguments_.pool,
                       text("The first node's HOST:PORT, or etcd[+https]://HOST:PORT; by default "
                            "$TOWLINE_POOL, or 127.0.0.1:",
                            kDefaultPoolPort));
    client->add_flag("--json", arguments_.json, "Print JSON");
    add_agent_options(*client, false);
    return client;
  }

  void add_name(CLI::App& command) {
    command.add_option("name", arguments_.name, "The name in the pool")->required();
  }

  void add_variant(CLI::App& command, const char* help) {
    add_value(command, "--variant", "VARIANT", arguments_.variant, help);
  }

  static void add_value(CLI::App& command, const char* flag, const char* type, auto& value,
                        const char* help) {
    command.add_option(flag, value, help)->type_name(type);
  }

  template <class Count>
  static void add_count(CLI::App& command, const char* flag, Count& count, const char* help) {
    command.add_option_function<int64_t>(
               flag, [&count](int64_t number) { count = number; }, help)
        ->check(CLI::Range(int64_t{1}, INT64_MAX).description(""));
  }

  static void add_size(CLI::App& command, const char* flag, std::optional<uint64_t>& size,
                       const char* help) {
    command
        .add_option_function<std::string>(
            flag, [&size](const std::string& value) { size = parse_bytes(value); }, help)
        ->type_name("SIZE");
  }

  void add_agent_options(CLI::App& command, bool listens) {
    for (const Option& option : option_table()) {
      // A token on the command line would show in every user's process list.
      if (option.name == "token") continue;
      if (!listens && (option.name == "listen" || option.name == "advertise")) continue;
      std::string flag = text("--", option.name);
      std::ranges::replace(flag, '_', '-');
      const auto set = [this, name = option.name](const std::string& value) {
        set_option(arguments_.agent, name, value);
      };
      command.add_option_function<std::string>(flag, set, std::string(option.help))
          ->group("Transport")
          ->type_name("VALUE");
    }
  }

  CLI::App app_{"Moves model weights between processes and machines.", "towline"};
  Arguments arguments_;
};

}  // namespace
}  // namespace towline::cli

int main(int count, char** words) try {
  const towline::cli::StopSignals signals;
  const int status = towline::cli::CommandLine().run(count, words);
  towline::cli::StopSignals::die_if_pending();
  return status;
} catch (const std::exception& error) {
  towline::cli::StopSignals::die_if_pending();
  towline::warn(error.what());
  return 1;
}
