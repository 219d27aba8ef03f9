#include <sys/resource.h>

#include <csignal>
#include <utility>

#include <towline/common/log.hpp>
#include <towline/common/system.hpp>
#include <towline/engine/pool/monitor.hpp>

#include "commands.hpp"
#include "hub.hpp"
#include "progress_bar.hpp"
#include "serving.hpp"
#include "stop_signals.hpp"

namespace towline::cli {
namespace {

constexpr uint16_t kDefaultMetricsPort = kDefaultPoolPort + 1;

/// Expands a leading "~/", which a shell leaves alone after "NAME=".
std::string expand_home(const std::string& path) {
  return path.starts_with("~/") ? environment("HOME") + path.substr(1) : path;
}

std::vector<std::pair<std::string, Checkpoint>> open_checkpoints(const Arguments& arguments) {
  std::vector<std::pair<std::string, Checkpoint>> opened;
  for (const std::string& checkpoint : arguments.checkpoints) {
    const size_t equals = checkpoint.find('=');
    if (equals == std::string::npos || equals == 0 || equals + 1 == checkpoint.size()) {
      throw InvalidArgumentError(quote(checkpoint), " is not NAME=PATH");
    }
    opened.emplace_back(checkpoint.substr(0, equals),
                        open_checkpoint(expand_home(checkpoint.substr(equals + 1)), arguments));
  }
  return opened;
}

/// Starts a node that holds the checkpoints. Their files are closed again when this returns.
PoolNode start_node(const AgentOptions& options, const Arguments& arguments) {
  const auto checkpoints = open_checkpoints(arguments);
  NodeOptions node{arguments.capacity, arguments.join, {}, arguments.disk_capacity};
  if (arguments.data_dir) {
    if (arguments.data_dir->empty())
      throw InvalidArgumentError("--data-dir is empty (give a path, or `none`)");
    node.data_dir = *arguments.data_dir == "none" ? "" : expand_home(*arguments.data_dir);
  }
  const ProgressBar bar("loading");
  return {node, options, checkpoints, bar.progress().get()};
}

void drain(PoolNode& node, Duration timeout) {
  if (!node.drain(timeout)) warn("stopping while this node is still in use");
  if (const size_t lost = node.at_stake().size(); lost > 0) {
    throw ResourceError("this stop loses ",
                        lost == 1 ? "the version" : text("the ", lost, " versions"),
                        " named above");
  }
}

}  // namespace

void serve(const Arguments& arguments) {
  // Each peer takes several descriptors, and the usual soft limit is only there for `select`.
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  const AgentOptions options = with_default_port(arguments.agent);
  const std::string metrics =
      arguments.metrics ? Address::parse(*arguments.metrics, kDefaultMetricsPort).str() : "";
  PoolNode node = start_node(options, arguments);
  std::optional<NodeMonitor> monitor;
  if (!metrics.empty()) monitor.emplace(node, metrics);
  announce("listening", node.address());
  if (monitor) announce("metrics", monitor->address());
  // Ctrl-C also ends the `tee` that reads the log, and the drain must outlive that.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  StopSignals::wait();
  drain(node, arguments.drain_timeout);
}

}  // namespace towline::cli
