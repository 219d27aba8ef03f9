#pragma once

#include <optional>
#include <string>

#include <towline/transport/options.hpp>

#include "support/relay.hpp"

namespace towline::test {

/// Holds up the data between one peer and an owner in this process, while their control channel
/// goes on. Streams go through a relay. Otherwise packets are dropped, and sent again later: by the
/// guest's router for RDMA, and by a filter on the sockets that UCX or libfabric made.
class DataHold {
 public:
  DataHold(const std::string& backend, const std::string& owner);
  DataHold(const DataHold&) = delete;
  DataHold& operator=(const DataHold&) = delete;
  ~DataHold();

  /// Returns the options that both agents need. UCX gets a device, because its shared memory cannot
  /// be held up.
  static AgentOptions holdable(AgentOptions options) {
    if (options.backend == "ucx" && options.nic.empty()) options.nic = "lo";
    return options;
  }

  /// Returns the address to which the one peer should connect.
  const std::string& address() const { return relay_ ? relay_->address() : owner_; }

  void hold() { set(true); }
  void release() { set(false); }

 private:
  void set(bool held);

  std::string owner_;
  std::optional<Relay> relay_;
  bool held_ = false;
};

}  // namespace towline::test
