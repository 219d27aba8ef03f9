#pragma once

#include <sched.h>

#include <condition_variable>
#include <filesystem>
#include <map>
#include <memory>
#include <set>

#include <towline/common/text.hpp>

#include "simulated/fabric/event_queue.hpp"
#include "simulated/fabric/fabric.hpp"
#include "simulated/fabric/registry.hpp"

// This is the state behind the modelled libibverbs. Only that library's sources include it. The
// `Model`'s lock guards everything here, but for a completion queue's entries and the events.

namespace towline::test::fabric {

/// The limits that every modelled device reports and enforces.
inline constexpr int kMostRequests = 32'768;
inline constexpr int kMostCompletions = 4'194'303;
inline constexpr int kMostGatherEntries = 30;
inline constexpr int kMostReadsInFlight = 16;

struct Host;
struct ModelContext;

/// Something that carries one request at a time, such as one direction of a link.
struct Resource {
  /// The model's time at which it has carried all that it has been given.
  double free_at = 0;
};

struct Duplex {
  Resource out;
  Resource in;
};

struct Port : ibv_device {
  Host* host = nullptr;
  PortId id;
  PortTable table;
  uint16_t lid = 0;
  /// The table has holes.
  std::map<uint32_t, ibv_gid_entry> gids;
  PathState path = PathState::kOpen;
  /// There is one link for each member of a bond.
  std::vector<Duplex> links;
  std::set<ModelContext*> contexts;
  /// This counts the queue pairs that have been connected to each port.
  std::map<const Port*, uint32_t> pairs_connected;
};

struct Host {
  HostTable table;
  std::deque<Port> ports;
  /// The PCIe links by bus, and the switches' links to their host bridges by switch.
  std::map<int, Duplex> device_links;
  std::map<int, Duplex> uplinks;
  std::map<int, Duplex> gpus_through_bridges;
  std::array<Resource, 2> socket_links;
  std::array<cpu_set_t, 2> processors{};
  std::filesystem::path topology_file;
  ObjectCounts counts;
};

struct ModelContext : ibv_context {
  Port& port() const { return *static_cast<Port*>(device); }

  EventQueue<ibv_event_type> events;
  int users = 0;
};

inline Port& port_of(ibv_context* context) { return static_cast<ModelContext*>(context)->port(); }

struct ModelDomain : ibv_pd {
  int users = 0;
};

struct ModelChannel : ibv_comp_channel {
  EventQueue<ibv_cq*> events;
};

/// It has cache lines of its own, so that null devices share none.
struct alignas(128) ModelQueue : ibv_cq {
  struct Entry {
    ibv_wc completion;
    /// Polling the entry frees the send queue's slots up to this count of requests.
    uint64_t frees = 0;
  };

  /// Adds an entry, and raises an event if the queue is armed. Returns false for an overrun.
  bool push(const Entry& entry);

  std::mutex entries_mutex;
  std::deque<Entry> entries;
  bool is_armed = false;
  std::atomic<int> unacknowledged = 0;
  int users = 0;
};

/// A work request that has been posted, and has not completed.
struct Request {
  /// Its `sg_list` and `next` are stale.
  ibv_send_wr work{};
  std::vector<ibv_sge> entries;
  uint64_t size = 0;
  std::thread::id poster;
  bool is_from_afar = false;
  /// The model's time at which it completes. It is empty until the request has got through.
  std::optional<double> due = {};
};

struct ModelPair : ibv_qp {
  QueuePairRecord* record = nullptr;
  ibv_qp_cap limits{};
  bool signals_all = false;
  std::deque<Request> requests;
  /// These count requests since the start.
  uint64_t posted = 0;
  uint64_t completed = 0;
  uint64_t freed = 0;
  Resource reads;
  /// A bond picks a member by this.
  uint64_t hash = 0;
  /// The real time since which its packets have been lost.
  std::optional<Clock::time_point> lost_since;
};

struct Model {
  /// The model is never destroyed, since its thread and its objects can outlast `main`.
  static Model& get();

  Port& port(PortId id) { return hosts.at(id.host)->ports.at(id.index); }
  template <class... Parts>
  void misuse(const Parts&... parts) {
    misuses.push_back(text(parts...));
  }

  /// Plugs in the hosts of the preloaded processes that have joined since the last call.
  void add_joined_hosts();

  std::mutex mutex;
  /// This is notified whenever a request is posted or a path changes.
  std::condition_variable changed;
  Registry* registry = nullptr;
  std::vector<std::unique_ptr<Host>> hosts;
  Host* shown = nullptr;
  /// In a preloaded process, this is the table of every host.
  std::optional<HostTable> preloaded;
  std::map<uint32_t, ModelPair*> pairs;
  std::vector<std::string> misuses;

  /// All of these return to their defaults at a reset.
  struct Settings {
    bool moves_bytes = true;
    double slowdown = 0;
    Duration resolution_timeout = std::chrono::seconds(1);
    /// The actions of `after_bytes`, by the value of `carried` that sets each off.
    std::multimap<uint64_t, std::function<void()>> actions;
  } settings;
  int blocked_resolutions = 0;
  uint64_t carried = 0;
};

/// Fails a request for an event when there is none. The caller does not hold the lock.
int no_event(int descriptor);

}  // namespace towline::test::fabric
