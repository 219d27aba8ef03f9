#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/io/device_loop.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline {

/// Holds what an agent's initiator and target share: the options, the counters, the threads and the
/// backends. `Agent` creates it, and `Server` and every `Connection` keep it alive. Any thread may
/// use it.
class Runtime {
 public:
  /// Throws when `options` are invalid, or name a backend that cannot work.
  explicit Runtime(AgentOptions options);

  /// Returns the options, completed from the environment and with the token resolved.
  const AgentOptions& options() const { return options_; }
  Counters& counters() { return counters_; }
  /// Returns the loop that owns the control sockets and the timers. Its tasks must not block or run
  /// long.
  Loop& control() { return control_; }
  /// Returns the loop for work that may block or run long: registering, planning and services.
  Loop& workers() { return workers_; }

  /// Runs `task` on a dialer thread. This is for work that waits on a peer's workers, and so must
  /// not occupy one of ours. The task is dropped if the agent is closing.
  void dial_in_background(Task task) { dialers_.post(std::move(task)); }

  /// Returns true if the backend's `accept` can wait for the network. It then runs through
  /// `accept_in_background`, so that dead rails cannot hold up registrations and services.
  static bool accept_blocks(std::string_view backend);
  void accept_in_background(Task task) { acceptors_.post(std::move(task)); }

  /// Returns the loop that copies to and from devices, and starts it on first use. Throws if the
  /// agent is closing.
  DeviceLoop& devices();

  /// Returns the names of the backends that the options allow, best first.
  const std::vector<std::string>& backend_names() const { return names_; }
  /// Starts the backend on first use. Throws the reason when it is not allowed or cannot work.
  Backend& backend(std::string_view name);

  /// Calls `Backend::reach` for each device that holds `memory`, and throws if one fails or the
  /// options demand staging. Each backend probes each device only once.
  std::string reach(std::string_view backend, const Memory& memory);

  /// Throws in a forked child.
  void check_process() const;

  /// Joins every thread. Call it after every connection and session has been closed.
  void stop();

  /// Returns true if a key stays valid after its grant has been revoked, as it does in a group.
  bool keys_outlive_grants() const { return keys_outlive_grants_; }
  void let_keys_outlive_grants() { keys_outlive_grants_ = true; }

 private:
  AgentOptions options_;
  Counters counters_;
  std::vector<std::string> names_;
  Loop control_;
  Loop workers_;
  /// This is held while a backend starts, which can take seconds. The control thread takes only
  /// `mutex_`.
  std::mutex starting_;
  std::mutex mutex_;
  bool stopping_ = false;
  ThreadPool dialers_{"towline-dialer", kMaxDialers};
  ThreadPool acceptors_{"towline-accept", kMaxDialers};
  std::optional<DeviceLoop> devices_;
  std::map<std::string, std::unique_ptr<Backend>, std::less<>> backends_;
  std::mutex probing_;
  std::map<std::pair<Backend*, Device*>, std::pair<Status, std::string>> probed_;
  std::atomic<bool> keys_outlive_grants_ = false;
};

}  // namespace towline
