#pragma once

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>

// This is a device whose copies take the time that a bus would, and no core's. staging.cpp uses it,
// from any thread.

namespace towline::bench {

class ModelledBus final : public Device {
 public:
  explicit ModelledBus(double bytes_per_second) : rate_(bytes_per_second) {}

  /// While this is true, a copy also moves its bytes, at once and on the calling thread.
  std::atomic<bool> moves_bytes = false;

  std::string name() const override { return "a modelled bus"; }
  int ordinal() const override { return 0; }
  std::string bus_id() const override { return "0000:00:00.0"; }

  std::shared_ptr<Allocation> allocate(uint64_t size) override {
    const std::shared_ptr<Allocation> pages = Allocation::create(size);
    return std::make_shared<Allocation>(*this, pages->region(), pages);
  }

  std::shared_ptr<void> pin(Region region) override {
    const std::scoped_lock lock(mutex_);
    pinned_.insert(region);
    return {nullptr, [this, region](void* /*nothing*/) {
              const std::scoped_lock again(mutex_);
              pinned_.erase(region);
            }};
  }

  bool reaches(Region region) override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(pinned_, [&](const Region& each) { return each.contains(region); });
  }

  std::shared_ptr<Allocation> allocate_scratch(uint64_t size) override { return allocate(size); }
  std::shared_ptr<void> pin_read_only(Region region) override { return pin(region); }
  std::shared_ptr<Stream> make_stream() override { return std::make_shared<BusStream>(*this); }
  std::shared_ptr<Stream> current_stream() override { return make_stream(); }
  std::shared_ptr<void> enter() override { return nullptr; }
  std::string share(const Allocation& /*allocation*/) override { refuse(); }
  std::shared_ptr<Allocation> open(std::string_view /*handle*/, uint64_t /*size*/) override {
    refuse();
  }
  Descriptor offer_to_nic(Region /*region*/) override { refuse(); }
  void flush_nic_writes() override {}

 private:
  // These are the times that the calling thread spends in the driver, and that a copy takes to
  // start.
  static constexpr std::chrono::microseconds kCopyCall{4};
  static constexpr std::chrono::microseconds kRecordCall{3};
  static constexpr std::chrono::microseconds kQueryCall{1};
  static constexpr std::chrono::microseconds kCopyLatency{8};

  [[noreturn]] static void refuse() { throw ResourceError("the model only copies"); }

  static void spin(Duration length) {
    for (const auto end = Clock::now() + length; Clock::now() < end;) continue;
  }

  struct BusMark final : Mark {
    BusMark(const void* in, Clock::time_point when) : stream(in), at(when) {}

    bool reached() const override {
      spin(kQueryCall);
      return Clock::now() >= at;
    }
    void wait() const override { std::this_thread::sleep_until(at); }
    const void* order() const override { return stream; }

    const void* stream;
    Clock::time_point at;
  };

  class BusStream final : public Stream {
   public:
    explicit BusStream(ModelledBus& bus) : bus_(bus) {}

    void copy(std::span<const Run> runs) override {
      for (const Run& run : runs) {
        spin(kCopyCall);
        idle_at_ = bus_.carry(run, std::max(idle_at_, Clock::now() + kCopyLatency));
      }
    }

    std::shared_ptr<const Mark> mark() override {
      spin(kRecordCall);
      return std::make_shared<BusMark>(this, idle_at_);
    }

    void wait(const Mark& mark) override {
      idle_at_ = std::max(idle_at_, dynamic_cast<const BusMark&>(mark).at);
    }

    Device& device() const override { return bus_; }
    void* handle() const override { return nullptr; }
    void reduce(const ReducedTerms& /*terms*/) override { refuse(); }
    void compare(const ComparedArrays& /*arrays*/) override { refuse(); }
    void add(const AddedChanges& /*changes*/) override { refuse(); }
    void follow(Stream& other) override { wait(*other.mark()); }
    std::optional<uint64_t> capture() const override { return std::nullopt; }
    void drain() noexcept override { std::this_thread::sleep_until(idle_at_); }

   private:
    ModelledBus& bus_;
    Clock::time_point idle_at_;
  };

  /// Returns when a copy ends. Each direction of the bus carries one copy at a time.
  Clock::time_point carry(const Run& run, Clock::time_point earliest) {
    for (uint64_t index = 0; moves_bytes && index < run.count; ++index) {
      std::memcpy(Region{run.destination + index * run.destination_stride}.pointer(),
                  Region{run.source + index * run.source_stride}.pointer(), run.size);
    }
    Clock::time_point& free_at = reaches({run.source, 1}) ? inward_free_at_ : outward_free_at_;
    const std::chrono::duration<double> length(static_cast<double>(run.size * run.count) / rate_);
    const std::scoped_lock lock(mutex_);
    return free_at = std::max(free_at, earliest) + std::chrono::duration_cast<Duration>(length);
  }

  const double rate_;
  std::mutex mutex_;
  std::set<Region> pinned_;
  Clock::time_point inward_free_at_;
  Clock::time_point outward_free_at_;
};

}  // namespace towline::bench
