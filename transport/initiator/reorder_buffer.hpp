#pragma once

#include <boost/container/static_vector.hpp>

#include <array>
#include <deque>
#include <mutex>

#include <towline/transport/backend/backend.hpp>

namespace towline {

class Reordering;

/// Host memory in which a connection's transposing transfers take turns, a slot at a time. It is
/// made on first use. Any thread may use it.
class ReorderBuffer {
 public:
  static constexpr size_t kSlots = 4;
  /// Small enough that a slot is still in the cache when it is reordered.
  static constexpr uint64_t kSlotBytes = kMiB;

  ReorderBuffer();

  /// The whole buffer, as a batch with no plan that `link` has prepared. May block, the first time.
  std::shared_ptr<const Batch> prepared(Direction direction, Link& link);
  /// The connection has closed. The memory is freed once no transfer holds it.
  void close();

  /// Gives `transfer` slots, after those that came before it, for as long as it wants them.
  void enlist(std::shared_ptr<Reordering> transfer);
  void give_back(Region slot);

 private:
  void hand_out(std::unique_lock<std::mutex> lock);

  /// Held while the batches are made, which can be slow.
  std::mutex preparing_;

  std::mutex mutex_;
  bool closed_ = false;
  /// By direction. Both are the same memory.
  std::array<std::shared_ptr<const Batch>, 2> prepared_;
  boost::container::static_vector<Region, kSlots> free_;
  std::deque<std::shared_ptr<Reordering>> waiting_;
  /// One thread hands out slots at a time, so that a slot which comes straight back causes no
  /// recursion.
  bool is_handing_out_ = false;
};

}  // namespace towline
