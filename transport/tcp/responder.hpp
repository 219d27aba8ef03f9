#pragma once

#include <towline/transport/loop.hpp>
#include <towline/transport/tcp/io_list.hpp>
#include <towline/transport/tcp/wire.hpp>

namespace towline::tcp {

/// The owner's end of one stream: it plays the NIC, and checks each slice against the peer's loans.
/// Its state belongs to its lane's thread; any thread may call it.
class Responder : public std::enable_shared_from_this<Responder> {
 public:
  Responder(Loop& lane, Descriptor socket, InletSetup setup);

  void start();
  void close();

 private:
  enum class Step : uint8_t { kHeader, kRegions, kData, kAcknowledge };

  void pump();
  /// Sets up the step that follows a finished one.
  Status next_step();
  Status list_data();
  void shut();

  Loop& lane_;
  Watch socket_;
  InletSetup setup_;

  Step step_ = Step::kHeader;
  IoList io_;
  SliceHeader header_{};
  std::vector<Region> regions_;
  /// Held for as long as `io_` points into its memory.
  std::shared_ptr<const Loan> loan_;
};

}  // namespace towline::tcp
