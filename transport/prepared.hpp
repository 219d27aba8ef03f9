#pragma once

#include <memory>

#include <towline/transport/transfer.hpp>

namespace towline {

class Connection;
class TransferSpec;

/// The TransferOptions that every run of a prepared transfer shares.
struct PrepareOptions {
  std::optional<Dims> remote_rows = {};
  std::optional<Dims> local_rows = {};
  int64_t dim = 0;
  std::optional<bool> urgent = {};
  bool checksum = false;
};

/// The TransferOptions that each run has of its own.
struct RunOptions {
  std::optional<std::string> notice = {};
  std::optional<Event> after = {};
  std::optional<Duration> timeout = {};
};

/// A transfer that has been planned and registered, to be run any number of times. It holds its
/// local tensors and its connection, and does not hold up a revoke. Any thread may use it.
class Prepared {
 public:
  /// Starts one run. If the grant's name has been exposed anew, the transfer is planned again
  /// first. A repeated run does not allocate, unless it has a notice, a checksum, a gate that is
  /// still shut, strides to reorder or a device.
  Transfer run(RunOptions options = {}) const;

 private:
  friend class Peer;
  Prepared(std::shared_ptr<const void> agent, std::shared_ptr<Connection> connection,
           std::shared_ptr<TransferSpec> spec);

  std::shared_ptr<const void> agent_;
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<TransferSpec> spec_;
};

}  // namespace towline
