#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include <towline/storage/memory/allocation.hpp>

namespace towline {

/// A range of contiguous bytes, and the allocation that keeps them in place.
struct Span {
  std::byte* data = nullptr;
  uint64_t size = 0;
  std::shared_ptr<Allocation> owner;

  Region region() const { return {reinterpret_cast<uintptr_t>(data), size}; }
};

/// The owner of borrowed memory, who must be told when this process overwrites that memory.
class MemoryLender {
 public:
  virtual ~MemoryLender() = default;
  /// Reports a write to the memory. Any thread may call it.
  virtual void note_write() const = 0;
};

/// A Memory is a list of spans laid end to end, so that an offset from 0 to `size()` names a byte.
/// Plans and peers speak in these offsets, never in addresses. Copies share the spans and keep them
/// alive.
class Memory {
 public:
  /// Makes an empty Memory.
  Memory() = default;
  /// Covers one whole allocation.
  explicit Memory(const std::shared_ptr<Allocation>& allocation);
  /// `lender` is held for as long as the spans are. Throws for a span outside its owner.
  explicit Memory(std::vector<Span> spans, std::shared_ptr<const MemoryLender> lender = nullptr);

  /// Each public call that writes to its caller's memory calls this once, before it returns.
  void note_write() const {
    if (table_ && table_->lender) table_->lender->note_write();
  }

  uint64_t size() const { return table_ ? table_->starts.back() : 0; }
  std::span<const Span> spans() const { return table_ ? table_->spans : std::span<const Span>(); }
  /// Returns the devices that hold any of the memory. The device of an empty span counts too.
  std::span<Device* const> devices() const {
    return table_ ? table_->devices : std::span<Device* const>();
  }
  bool on_device() const { return !devices().empty(); }
  /// Returns the device that holds all of the memory, or null.
  Device* sole_device() const {
    return devices().size() == 1 && !table_->on_host ? devices().front() : nullptr;
  }
  /// True if `offsets` name bytes of this memory. It is safe for any numbers, including a peer's.
  bool holds(Region offsets) const {
    return offsets.start <= size() && offsets.size <= size() - offsets.start;
  }

  /// Turns offsets into pointers. That takes constant time while the offsets advance, and otherwise
  /// a bisection. Only one thread may use it at a time, and the Memory must outlive it.
  class Locator {
   public:
    explicit Locator(const Memory& memory) : memory_(&memory) {}

    /// Returns the bytes from `offset`, which is below `size()`, to the end of its span.
    std::span<std::byte> at(uint64_t offset) {
      const SpanTable& table = *memory_->table_;
      if (offset < table.starts[index_] || offset >= table.starts[index_ + 1]) seek(offset);
      return {table.spans[index_].data + (offset - table.starts[index_]),
              table.starts[index_ + 1] - offset};
    }

    /// Calls `visit` on each stretch of `offsets` that is contiguous in memory.
    template <class Visit>
    void each_part(Region offsets, const Visit& visit) {
      for (uint64_t next = offsets.start; next < offsets.end();) {
        const std::span rest = at(next);
        const std::span part = rest.first(std::min(rest.size(), offsets.end() - next));
        visit(part);
        next += part.size();
      }
    }

    /// Returns the index of the span that `at` found last.
    size_t index() const { return index_; }

   private:
    void seek(uint64_t offset);

    const Memory* memory_;
    size_t index_ = 0;
  };

 private:
  struct SpanTable {
    std::vector<Span> spans;
    std::vector<uint64_t> starts;  ///< The offset of each span, followed by the total size.
    std::shared_ptr<const MemoryLender> lender;
    std::vector<Device*> devices;
    bool on_host;
  };

  std::shared_ptr<const SpanTable> table_;
};

}  // namespace towline
