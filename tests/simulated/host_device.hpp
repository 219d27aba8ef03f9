#pragma once

#include <atomic>
#include <functional>

#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>

namespace towline::test {

class Graph;
class HostDevice;

/// A stream whose own thread does the work, each piece after a random delay.
class HostStream final : public Stream {
 public:
  explicit HostStream(HostDevice& device);
  HostStream(const HostStream&) = delete;
  HostStream& operator=(const HostStream&) = delete;
  /// Work that is already queued goes on running.
  ~HostStream() override;

  /// Queues a function, as a GPU queues a kernel. If the function throws, the device fails.
  void launch(std::function<void()> kernel);

  Device& device() const override;
  void* handle() const override { return queue_.get(); }
  /// A destination holds poison during the delay, so that whoever reads it too early is caught.
  void copy(std::span<const Run> runs) override;
  void reduce(const ReducedTerms& terms) override;
  void compare(const ComparedArrays& arrays) override;
  void add(const AddedChanges& changes) override;
  std::shared_ptr<const Mark> mark() override;
  void wait(const Mark& mark) override;
  void follow(Stream& other) override { wait(*other.mark()); }
  std::optional<uint64_t> capture() const override;
  void drain() noexcept override;

  /// The graph that the stream is capturing, if any. Its marks then only order the graph's nodes.
  std::shared_ptr<Graph> graph;

 private:
  struct Queue;
  class HostMark;
  struct CapturedMark;

  HostDevice& device_;
  std::shared_ptr<Queue> queue_;
};

/// An asynchronous device that is made of host threads. Tests and the stand-in driver use it, from
/// any thread. The host faults if it touches the device's memory, and the device fails if it is
/// given memory that is freed or not pinned.
class HostDevice final : public Device {
 public:
  static constexpr int kCount = 4;
  /// A NIC in the guest can register the memory of the device with this number, as if by peer
  /// memory.
  static constexpr int kOpenToNics = 3;

  static HostDevice& get(int ordinal = 0);
  /// Returns the GPU at that PCI address of a modelled host, whose NICs take its dma-bufs.
  static HostDevice& at(int host, const std::string& bus_id);

  /// Returns where a kernel finds these bytes. It throws unless a device reaches them all.
  static std::shared_ptr<std::byte> resolve(Region region);

  /// No random delay is longer than this.
  std::atomic<Duration> delay{std::chrono::microseconds(200)};
  /// These count the calls to `Stream::copy` and to `flush_nic_writes`.
  std::atomic<uint64_t> copies = 0;
  std::atomic<uint64_t> flushes = 0;
  /// These count the bytes that have been pinned for reading only, and the reductions.
  std::atomic<uint64_t> pinned_read_only = 0;
  std::atomic<uint64_t> reductions = 0;
  /// This counts the dma-bufs that have been exported.
  std::atomic<uint64_t> exports = 0;
  std::atomic<bool> can_pin_read_only = true;
  /// This counts frees, unpins and unmappings, each of which would make a GPU's driver wait for all
  /// of its streams.
  std::atomic<uint64_t> synchronisations = 0;
  /// While this is true, those calls do not return, as if a long kernel were running.
  std::atomic<bool> busy = false;

  /// Makes the device do no more work, and its marks throw. An empty reason makes it work again.
  void fail(std::string reason);
  void check() const;

  /// Returns the stream of every thread that has not been given another.
  HostStream& default_stream() { return *default_; }
  /// Sets this thread's current stream. Null goes back to the default.
  static void use(std::shared_ptr<HostStream> stream);

  std::string name() const override;
  int ordinal() const override { return ordinal_; }
  std::string bus_id() const override { return bus_id_.empty() ? "0000:00:00.0" : bus_id_; }
  std::shared_ptr<Allocation> allocate(uint64_t size) override;
  std::shared_ptr<Allocation> allocate_scratch(uint64_t size) override;
  std::shared_ptr<void> pin(Region region) override;
  std::shared_ptr<void> pin_read_only(Region region) override;
  bool reaches(Region region) override;
  std::shared_ptr<Stream> make_stream() override { return std::make_shared<HostStream>(*this); }
  std::shared_ptr<Stream> current_stream() override;
  std::shared_ptr<void> enter() override { return nullptr; }
  std::string share(const Allocation& allocation) override;
  std::shared_ptr<Allocation> open(std::string_view handle, uint64_t size) override;
  Descriptor offer_to_nic(Region region) override;
  void flush_nic_writes() override { ++flushes; }

 private:
  explicit HostDevice(int ordinal, std::string bus_id = {})
      : ordinal_(ordinal), bus_id_(std::move(bus_id)) {}
  std::shared_ptr<void> counting_its_end(std::shared_ptr<void> keeper);

  const int ordinal_;
  /// This is empty unless the device is in a modelled host.
  const std::string bus_id_;
  mutable std::mutex mutex_;
  std::string failure_;
  const std::shared_ptr<HostStream> default_ = std::make_shared<HostStream>(*this);
};

}  // namespace towline::test
