#pragma once

#include <towline/transport/backends/verbs/port_watcher.hpp>
#include <towline/transport/backends/verbs/posting_threads.hpp>
#include <towline/transport/backends/verbs/wire.hpp>
#include <towline/transport/io/thread_pool.hpp>

namespace towline::verbs {

/// Is told, on the rails' loop, that the local ports may have changed.
class PortObserver {
 public:
  virtual ~PortObserver() = default;
  virtual void ports_changed() = 0;
};

/// The ports and threads that all of an agent's verbs links share. The backend owns it, and the
/// links and their rails refer to it. Any thread may use it.
class VerbsResources {
 public:
  VerbsResources(std::vector<std::shared_ptr<VerbsDevice>> ports, const AgentOptions& settings,
                 Counters& counts);
  ~VerbsResources() { stop(); }

  PortTable port_table() const;
  void add_observer(std::weak_ptr<PortObserver> observer);

  /// Returns the zones of `memory`. A port that refuses any of its GPUs is unreachable in all.
  std::vector<Zone> zones(const Memory& memory) const;

  /// Registers `spans` on each of the `wanted` ports, and returns a list with an entry for every
  /// port. A port that has broken down or refuses a GPU's memory has none, and must not keep the
  /// memory from the others. This throws for any other failure, and if all of them refuse.
  std::vector<std::optional<RegisteredMemory>> register_on(std::span<const size_t> wanted,
                                                           std::span<const Span> spans,
                                                           Access access,
                                                           Allocation* lifetime = nullptr) const;

  /// Joins the threads. Call it after every link has been closed.
  void stop();

  const std::vector<std::shared_ptr<VerbsDevice>> devices;
  const AgentOptions& options;
  Counters& counters;
  const NicLocality locality;
  PostingThreads posting;
  /// This loop runs the links' timers and decisions, and reads the ports' events.
  Loop rails_loop{"towline-rails"};
  /// These threads make and connect queue pairs. A dead address can block one for a second, so each
  /// rail that is being dialed has its own.
  ThreadPool setup_threads{"towline-setup", kMaxDialers};

 private:
  void notify_observers();

  /// The list belongs to the rails' loop.
  std::vector<std::weak_ptr<PortObserver>> observers_;
  PortWatcher watcher_;
  mutable std::atomic_flag has_warned_;
};

}  // namespace towline::verbs
