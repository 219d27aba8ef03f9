#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cstddef>

// The registry holds what a NIC must know of the other end: its queue pairs and its keys. It has no
// pointers of its own, so that several processes can map one. The fabric uses it under its lock,
// which does not hold other processes off.

namespace towline::test::fabric {

/// Names a port in any process.
struct PortId {
  int host = 0;
  int index = 0;
};

struct QueuePairRecord {
  /// This is 0 while the slot is free.
  std::atomic<uint32_t> number;
  int process;
  PortId port;
  uint32_t domain;
  ibv_qp_attr attributes;
  /// The source GID as it was at the move to RTR.
  ibv_gid source_gid;
};

struct RegionRecord {
  /// This is the key, or 0 while the slot is free.
  std::atomic<uint32_t> number;
  uint32_t domain;
  unsigned access;
  /// The GPU that holds the region, or -1 for host memory.
  int gpu;
  uint64_t address;
  uint64_t size;
  std::byte* bytes;
};

/// Records by number. No number is used twice, so a stale one finds nothing.
template <class Record, size_t kSlots>
class RecordTable {
 public:
  /// Returns null if the table is full.
  Record* claim() {
    for (size_t tries = 0; tries < kSlots; ++tries) {
      const uint32_t number = ++last_;
      Record& record = slots_.at(number % kSlots);
      if (uint32_t free = 0; record.number.compare_exchange_strong(free, number)) return &record;
    }
    return nullptr;
  }

  Record* find(uint32_t number) {
    Record& record = slots_.at(number % kSlots);
    return number != 0 && record.number == number ? &record : nullptr;
  }

 private:
  std::atomic<uint32_t> last_;
  std::array<Record, kSlots> slots_;
};

/// It begins as zeroed memory.
struct Registry {
  /// The number of preloaded processes that have joined, each of which is one host.
  std::atomic<int> joined;
  std::atomic<uint32_t> last_domain;
  RecordTable<QueuePairRecord, 1U << 15> queue_pairs;
  RecordTable<RegionRecord, 1U << 18> regions;
};

}  // namespace towline::test::fabric
