#pragma once

#include <tuple>

#include "simulated/fabric/model.hpp"

namespace towline::test::fabric {

/// Carries work requests across the fabric: it works out when each completes, and then checks it,
/// moves its bytes and counts them. Its own thread does the completing. Posters call it too, always
/// under the model's lock.
class Carrier {
 public:
  /// Starts the thread at the first call.
  static Carrier& get();

  /// Sends the queue pair's new requests on their way, if its path is open.
  void launch(ModelPair& pair);
  Traffic take_traffic();

 private:
  /// The time until the next thing is due, by each clock.
  struct Outlook {
    std::optional<double> completion;
    std::optional<Clock::time_point> give_up;
  };

  [[noreturn]] void run();
  double now();
  /// Completes what is due on all queue pairs.
  Outlook advance();
  void advance(ModelPair& pair, Outlook& outlook);
  /// Returns the other end if the path to it is open.
  const QueuePairRecord* find_open_path(const ModelPair& pair);
  ibv_wc_status deliver(const ModelPair& pair, const QueuePairRecord& target);
  void count(const ModelPair& pair, const QueuePairRecord& target);
  /// Returns the GPU that holds the region of that key, or -1.
  int gpu_of(uint32_t key) const;

  Model& model_ = Model::get();
  /// The model's time in seconds, and the real time when it was last read.
  double now_ = 0;
  Clock::time_point read_at_ = Clock::now();

  /// The flows by queue pair, kind of request, and local and remote GPU.
  std::map<std::tuple<uint32_t, int, int, int>, Flow> flows_;
  std::optional<double> first_request_;
  double last_completion_ = 0;
};

}  // namespace towline::test::fabric
