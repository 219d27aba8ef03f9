#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include <towline/transport/backend/backend.hpp>
#include <towline/transport/io/device_loop.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline {

/// What the parts of one agent share. Any thread may use it.
class Runtime {
 public:
  /// Throws when `options` are invalid, or name a backend that cannot work.
  explicit Runtime(AgentOptions options);

  /// Complete, and with the token.
  const AgentOptions& options() const { return options_; }
  Counters& counters() { return counters_; }
  /// Owns the control sockets and the timers. Nothing on it may block or run long.
  Loop& control() { return control_; }
  /// For what may: registering, planning and services.
  Loop& workers() { return workers_; }

  /// For what waits on a peer's workers, and so must not hold ours. It starts on first use.
  /// The task is dropped if the agent is closing.
  void dial_in_background(Task task) { dialers_.post(std::move(task)); }

  /// Copies to and from devices. It starts on first use, and throws if the agent is closing.
  DeviceLoop& devices();

  /// The backends that the options allow, best first.
  const std::vector<std::string>& backend_names() const { return names_; }
  /// Starts the backend on first use. Throws the reason when it is not allowed or cannot work.
  Backend& backend(std::string_view name);

  /// `Backend::reach` for each device that holds `memory`, if the options allow it. Each is probed
  /// once.
  std::string reach(std::string_view backend, const Memory& memory);

  /// Throws in a forked child.
  void check_process() const;

  /// Joins every thread. Every connection and session has been closed.
  void stop();

  /// Whether a key stays valid after its grant has been revoked, as a group's does.
  bool keys_outlive_grants() const { return keys_outlive_grants_; }
  void let_keys_outlive_grants() { keys_outlive_grants_ = true; }

 private:
  AgentOptions options_;
  Counters counters_;
  std::vector<std::string> names_;
  Loop control_;
  Loop workers_;
  /// Held while a backend starts, which can take seconds. The control thread takes only `mutex_`.
  std::mutex starting_;
  std::mutex mutex_;
  bool stopping_ = false;
  ThreadPool dialers_{"towline-dialer", kMaxDialers};
  std::optional<DeviceLoop> devices_;
  std::map<std::string, std::unique_ptr<Backend>, std::less<>> backends_;
  std::mutex probing_;
  std::map<std::pair<Backend*, Device*>, std::pair<Status, std::string>> probed_;
  std::atomic<bool> keys_outlive_grants_ = false;
};

}  // namespace towline
