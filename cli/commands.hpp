#pragma once

#include <optional>
#include <string>
#include <vector>

#include <towline/transport/options.hpp>

// This header declares the subcommands of `towline`. main.cpp parses the command line into
// `Arguments`, and calls one of them on the main thread. A subcommand reports failure by throwing.

namespace towline::cli {

/// Holds every option of the command line. Each subcommand reads only its own fields.
struct Arguments {
  /// The command's own path, as it was invoked.
  std::string program;
  AgentOptions agent;
  std::string pool;
  std::string join;
  std::string name;
  std::string path;
  std::string variant;
  std::vector<std::string> checkpoints;
  /// The name whose details `ls` shows, if one was given.
  std::optional<std::string> shown;
  std::optional<uint64_t> version;
  std::optional<uint64_t> capacity;
  std::optional<uint64_t> max_shard_size;
  std::optional<std::string> peer;
  std::optional<uint64_t> size;
  std::string gpu;
  std::optional<std::string> metrics;
  Duration drain_timeout = std::chrono::seconds(20);
  std::optional<std::string> data_dir;
  std::optional<uint64_t> disk_capacity;
  std::optional<uint64_t> replicas;
  std::optional<uint64_t> keep;
  bool durable = false;
  bool nodes = false;
  bool json = false;
};

void serve(const Arguments& arguments);
void push(const Arguments& arguments);
void pull(const Arguments& arguments);
void list(const Arguments& arguments);
void remove(const Arguments& arguments);
void print_reader_token(const Arguments& arguments);
void doctor(const Arguments& arguments);
void bench(const Arguments& arguments);

}  // namespace towline::cli
