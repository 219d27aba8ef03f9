#pragma once

#include <cstdint>

namespace towline {

/// The counts since an agent started. Bytes and transfers are counted only by the agent that began
/// the transfer.
template <class Count>
struct BasicStats {
  Count transfers_done{};
  Count transfers_failed{};
  Count bytes_read{};
  Count bytes_written{};
  /// These count the part of the bytes above that came from or went to a GPU: through a pinned ring
  /// on either side, by a NIC alone, or through a mapping of the peer's memory.
  Count bytes_staged{};
  Count bytes_gpudirect{};
  Count bytes_ipc{};
  /// The number of memory regions that were registered with a device.
  Count registrations{};
  Count work_requests{};
  /// The number of calls that posted a chain of work requests.
  Count doorbells{};
  Count completions{};
  /// The number of times that a rail to some peer died, and that a rail came back.
  Count rails_lost{};
  Count rails_rejoined{};
  /// The number of peers that have connected to this agent, and how many of them have gone.
  Count peers_accepted{};
  Count peers_gone{};

  /// Calls `visit(name, fields...)` for every count, with that field of each of `stats`.
  template <class Visit, class... Stats>
  static void for_each(Visit visit, Stats&... stats) {
    visit("transfers_done", stats.transfers_done...);
    visit("transfers_failed", stats.transfers_failed...);
    visit("bytes_read", stats.bytes_read...);
    visit("bytes_written", stats.bytes_written...);
    visit("bytes_staged", stats.bytes_staged...);
    visit("bytes_gpudirect", stats.bytes_gpudirect...);
    visit("bytes_ipc", stats.bytes_ipc...);
    visit("registrations", stats.registrations...);
    visit("work_requests", stats.work_requests...);
    visit("doorbells", stats.doorbells...);
    visit("completions", stats.completions...);
    visit("rails_lost", stats.rails_lost...);
    visit("rails_rejoined", stats.rails_rejoined...);
    visit("peers_accepted", stats.peers_accepted...);
    visit("peers_gone", stats.peers_gone...);
  }
};

using AgentStats = BasicStats<uint64_t>;

}  // namespace towline
