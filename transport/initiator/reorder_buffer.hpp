#pragma once

#include <boost/container/static_vector.hpp>

#include <deque>
#include <mutex>

#include <towline/transport/initiator/bounce_buffer.hpp>

namespace towline {

class Reordering;

/// Host memory in which a connection's transposing transfers take turns, a slot at a time. It is
/// made on first use. Any thread may use it.
class ReorderBuffer : public BounceBuffer {
 public:
  static constexpr size_t kSlots = 4;
  /// Small enough that a slot is still in the cache when it is reordered.
  static constexpr uint64_t kSlotBytes = kMiB;

  ReorderBuffer();

  static Memory allocate() { return Memory(Allocation::create(kSlots * kSlotBytes)); }

  /// Gives `transfer` slots, after those that came before it, for as long as it wants them.
  void enqueue(std::shared_ptr<Reordering> transfer);
  void release(Region slot);

 private:
  void assign_slots(std::unique_lock<std::mutex> lock);

  std::mutex mutex_;
  boost::container::static_vector<Region, kSlots> free_;
  std::deque<std::shared_ptr<Reordering>> waiting_;
  /// One thread hands out slots at a time, so that a slot which comes straight back causes no
  /// recursion.
  bool is_assigning_ = false;
};

}  // namespace towline
