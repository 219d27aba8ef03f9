#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <towline/storage/memory/allocation.hpp>
#include <towline/storage/memory/change.hpp>
#include <towline/storage/memory/reduction.hpp>
#include <towline/storage/memory/run.hpp>

// These interfaces are all that staging, gating and scheduling know of a GPU. Any thread may make
// any of these calls. They throw ResourceError when the device refuses, or has failed. Only Towline
// implements these classes, and a release may add to them.

namespace towline {

/// A mark stands for the work that a stream had been given at some moment. Unlike a CUDA event, it
/// is recorded as it is made and never again, so a wait for it cannot come too early or bind to
/// later work.
class Mark {
 public:
  virtual ~Mark() = default;

  virtual bool reached() const = 0;
  /// Blocks until the mark has been reached.
  virtual void wait() const = 0;
  /// Returns an id that is equal for all marks of one stream. Those marks are reached in the order
  /// of their serial numbers.
  virtual const void* order() const = 0;
  uint64_t serial() const { return serial_; }

 private:
  static inline std::atomic<uint64_t> made = 0;

  uint64_t serial_ = ++made;
};

using Marks = std::vector<std::shared_ptr<const Mark>>;

inline void await(const Marks& marks) {
  for (const auto& mark : marks) mark->wait();
}

/// A queue of work that a device does in order. Only `drain` waits for that work.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual Device& device() const = 0;
  /// Returns the native handle, which on a CUDA device is a `cudaStream_t`.
  virtual void* handle() const = 0;

  /// Queues copies between addresses that the device reaches, in no particular order. The caller
  /// must keep the memory until a later mark has been reached.
  virtual void copy(std::span<const Run> runs) = 0;

  /// Queues a reduction of arrays in the device's memory, which must be aligned for their type.
  virtual void reduce(const ReducedTerms& terms) = 0;
  /// These queue one pass of a comparison, and the adding of changes. The arrays are in the
  /// device's memory, and the lists in pinned memory.
  virtual void compare(const ComparedArrays& arrays) = 0;
  virtual void add(const AddedChanges& changes) = 0;
  virtual std::shared_ptr<const Mark> mark() = 0;
  /// Makes the stream's later work wait for `mark`.
  virtual void wait(const Mark& mark) = 0;

  /// Makes the stream's later work wait for the work that `other` has now.
  virtual void follow(Stream& other) = 0;

  /// While the stream is capturing a graph, returns an id that no other capture has. Its work is
  /// then recorded and not run, and it has no marks. It can still `follow` and be followed, which
  /// draws the other stream into the capture, and can copy one contiguous run at a time.
  virtual std::optional<uint64_t> capture() const = 0;
  /// Blocks until the stream has done the work that it has now, or the device has failed. Unlike
  /// waiting for a mark, this allocates no memory.
  virtual void drain() noexcept = 0;
};

/// A processor with memory of its own, which the host cannot touch. It lasts as long as the
/// process.
class Device {
 public:
  virtual ~Device() = default;

  /// Returns a name such as "cuda:0".
  virtual std::string name() const = 0;
  virtual int ordinal() const = 0;
  /// Returns the PCI address, such as "0000:84:00.0".
  virtual std::string bus_id() const = 0;

  /// Allocates zeroed memory. Freeing it may wait for all of the device's work.
  virtual std::shared_ptr<Allocation> allocate(uint64_t size) = 0;
  /// Allocates memory for the work on this thread's current stream, and zeroes it in that stream's
  /// order. If it comes from a caching allocator, freeing it waits for nothing.
  virtual std::shared_ptr<Allocation> allocate_scratch(uint64_t size) = 0;
  /// Lets devices reach whole pages of host memory while the result lives.
  virtual std::shared_ptr<void> pin(Region region) = 0;

  /// Works like `pin` for pages that this process may only read. Not every device can.
  virtual std::shared_ptr<void> pin_read_only(Region region) = 0;
  /// True if this host memory has been pinned, by anyone.
  virtual bool reaches(Region region) = 0;

  /// Makes a stream that waits for no other stream, and has priority over compute.
  virtual std::shared_ptr<Stream> make_stream() = 0;
  /// Returns the stream that this thread's own work goes to.
  virtual std::shared_ptr<Stream> current_stream() = 0;
  /// Makes this the thread's device, for other libraries, while the result lives on that thread.
  virtual std::shared_ptr<void> enter() = 0;

  /// Returns a handle to the allocation, which another process on this host can pass to `open`.
  virtual std::string share(const Allocation& allocation) = 0;
  virtual std::shared_ptr<Allocation> open(std::string_view handle, uint64_t size) = 0;

  /// Readies whole pages for a NIC. Returns a dma-buf of them, where the device can make one.
  virtual Descriptor offer_to_nic(Region region) = 0;
  /// Makes what a NIC has written visible to the work that is queued next.
  virtual void flush_nic_writes() = 0;
};

}  // namespace towline
