#pragma once

#include <set>

#include <towline/engine/pool/options.hpp>
#include <towline/engine/pool/protocol/roster.hpp>
#include <towline/engine/pool/protocol/spread.hpp>

namespace towline::pooling {

/// Reads versions from all of their holders at once. A holder that is quick takes over extents from
/// one that is slow, and what a lost one was sending is read again from the others.
/// Any thread may use it, and one at a time may close it. The reads belong to a thread of its own.
class Fetcher {
 public:
  /// `roster` must outlive it.
  explicit Fetcher(Roster& roster);
  ~Fetcher() { close(); }

  /// `plan` goes from the version's offsets to those of `into`.
  Transfer fetch(std::shared_ptr<const Spread> spread, const Plan& plan, Memory into,
                 ReadOptions options = {});

  /// Cancels the reads, present and future.
  void close();

 private:
  class Fetch;

  Roster& roster_;
  /// Turns each reader to other replicas than the next.
  const uint32_t salt_;
  const std::shared_ptr<Loop> loop_;
  std::set<std::shared_ptr<Fetch>> running_;
  bool closed_ = false;
};

/// `why` a holder could not serve, with what it means if the holder lacks the version.
Status explain_loss(const Record& record, const std::string& holder, const Status& why);

}  // namespace towline::pooling
