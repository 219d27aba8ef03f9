#pragma once

#include <functional>
#include <thread>

#include <towline/common/units.hpp>

#include "simulated/fabric/host_table.hpp"

// These functions control the modelled fabric, which is a libibverbs.so.1 that a test or a
// benchmark links to. Any thread may call them. Every rate here is a model's, and none is a NIC's.

#pragma GCC visibility push(default)
namespace towline::test::fabric {

/// The model's rates, in bytes per second. Each direction of a link has its own.
inline constexpr double kQueuePairReadRate = 36e9;
inline constexpr double kPciLinkRate = 55e9;
inline constexpr double kSocketLinkRate = 60e9;
/// This bounds a GPU's bytes where they pass through a host bridge on their way to or from a NIC.
inline constexpr double kGpuThroughBridgeRate = 25e9;

/// Forgets all hosts, counts and settings. Nothing may be open.
void reset();
/// Plugs a host in, and returns its number.
int add_host(const HostTable& table);
/// Makes `ibv_get_device_list` and hwloc show that host from now on. This sets environment
/// variables, so no other thread may be reading those.
void show_host(int host);

/// While this is false, only requests of a few bytes move any. All are still checked and counted.
void set_moves_bytes(bool moves);
/// Ties the model's clock to the real one, slowed down that many times. With 0, which is the
/// default, the clock advances only while every other thread of the process sleeps. The results are
/// then those of an infinitely fast processor, and do not depend on the machine's load.
void set_slowdown(double slowdown);
/// Calls `action` on the fabric's thread, once that many more bytes have been carried.
void after_bytes(uint64_t bytes, std::function<void()> action);

struct PortName {
  int host = 0;
  std::string name;
};

/// Each of these changes a port, and raises the asynchronous event that a driver would.
void set_port_up(const PortName& port, bool is_up);
void move_gid(const PortName& port);
void change_lid(const PortName& port);

/// The ways in which the path to a port can go wrong, with no event on either host.
enum class PathState : uint8_t {
  kOpen,
  kPaused,     ///< Packets wait, and none is lost.
  kBlackHole,  ///< Packets are lost, until the queue pair has used up its retries.
  kNoAnswer,   ///< Packets are lost, and a move to RTR towards it blocks and then fails.
};
void set_path(const PortName& port, PathState state);
/// Sets how long a move to RTR waits for a RoCE address to answer. The default is a second.
void set_resolution_timeout(Duration timeout);
/// Returns how many threads are in that wait now.
int blocked_resolutions();

/// One end of a queue pair's connection, and of the bytes that it carried.
struct FlowEnd {
  std::string port;
  /// The GPU that holds the bytes, or -1 for host memory.
  int gpu = -1;
  int traffic_class = 0;
  int service_level = 0;
  int gid_index = 0;
  uint16_t partition = 0;
};

/// The bytes that one queue pair has carried in one direction between two places in memory.
struct Flow {
  /// `local` is the end that posted the requests.
  FlowEnd local;
  FlowEnd remote;
  uint32_t queue_pair = 0;
  /// The time for which the queue pair retries before it gives up.
  Duration patience{};
  bool crosses_rail = false;
  /// These are true if, at either end, the bytes leave a GPU's PCIe switch or cross sockets.
  bool crosses_switch = false;
  bool crosses_socket = false;

  uint64_t bytes = 0;
  uint64_t requests = 0;
  uint64_t gather_entries = 0;
  /// The thread that posted the last request, and how many requests were posted by a thread that
  /// was free to run on a socket other than the port's.
  std::thread::id poster = {};
  uint64_t posted_from_afar = 0;
};

/// What the fabric has carried. Requests of a few bytes, which only probe or flush, are left out.
struct Traffic {
  std::vector<Flow> flows;
  /// The model's time from the first request until the last completion, in seconds.
  double elapsed = 0;

  /// Returns the bytes of the flows that `filter` accepts.
  template <class Filter>
  uint64_t bytes(Filter filter) const {
    uint64_t sum = 0;
    for (const Flow& flow : flows) sum += std::invoke(filter, flow) ? flow.bytes : 0;
    return sum;
  }
  uint64_t bytes() const { return bytes(&Flow::bytes); }
  double rate() const { return static_cast<double>(bytes()) / elapsed; }
};

/// Returns the traffic since the last call.
Traffic take_traffic();

/// The objects that exist on one host now.
struct ObjectCounts {
  int contexts = 0;
  int channels = 0;
  int completion_queues = 0;
  int queue_pairs = 0;
  int regions = 0;

  bool operator==(const ObjectCounts&) const = default;
};
ObjectCounts count_objects(int host);

/// Returns, and forgets, each use of verbs that a real device would have punished.
std::vector<std::string> take_misuses();

}  // namespace towline::test::fabric
#pragma GCC visibility pop
