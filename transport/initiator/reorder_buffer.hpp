#pragma once

#include <boost/container/static_vector.hpp>

#include <deque>
#include <mutex>

#include <towline/transport/initiator/bounce_buffer.hpp>

namespace towline {

class Reordering;

/// The bounce buffer in which a connection's transposing transfers take turns, a slot at a time. A
/// Reordering calls it on whichever thread starts the transfer or ends a leg. Any thread may use
/// it.
class ReorderBuffer : public BounceBuffer {
 public:
  static constexpr size_t kSlots = 4;
  /// A slot is small enough that it is still in the CPU's cache when it is reordered.
  static constexpr uint64_t kSlotBytes = kMiB;

  ReorderBuffer();

  static Memory allocate() { return Memory(Allocation::create(kSlots * kSlotBytes)); }

  /// Gives `transfer` slots for as long as it needs them, once the earlier transfers have had
  /// theirs.
  void enqueue(std::shared_ptr<Reordering> transfer);
  void release(Region slot);

 private:
  void assign_slots(std::unique_lock<std::mutex> lock);

  std::mutex mutex_;
  boost::container::static_vector<Region, kSlots> free_;
  std::deque<std::shared_ptr<Reordering>> waiting_;
  /// True while a thread assigns slots. Only one does so at a time, so that a slot which comes
  /// straight back causes no recursion.
  bool is_assigning_ = false;
};

}  // namespace towline
