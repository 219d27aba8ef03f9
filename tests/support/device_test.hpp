#pragma once

#include <towline/common/system.hpp>
#include <towline/transport/event.hpp>

#include "simulated/host_device.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "support/patterns.hpp"

namespace towline::test {

/// Returns true if a test may skip because `use_memory` failed with this status.
inline bool is_excused(const std::string& kind, const Status& failure) {
  return kind == "cuda" ? environment("TOWLINE_TEST_NEEDS_GPU").empty()
                        : failure.code() == Code::kNotFound;
}

/// Calls `use_memory` in `SetUp`, and skips the test with the reason if that fails.
#define REQUIRE_MEMORY(kind)                                   \
  if (const Status chosen = use_memory(kind); !chosen.ok()) {  \
    ASSERT_TRUE(is_excused(kind, chosen)) << chosen.message(); \
    GTEST_SKIP() << chosen.message();                          \
  }

/// A test of one kind of memory, which it names in `SetUp`.
class MemoryTest : public ::testing::Test {
 protected:
  void TearDown() override { use_memory("").check(); }
};

/// A test that every kind of device must pass.
class DeviceTest : public MemoryTest, public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { REQUIRE_MEMORY(GetParam()); }
};

#define ON_EVERY_DEVICE(Suite)                                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("simulated", "standin", "cuda"), \
                           [](const auto& instance) { return instance.param; })

/// A test that needs to hold a stream up, or to look inside the device.
class SimulatedTest : public MemoryTest {
 protected:
  void SetUp() override { REQUIRE_MEMORY("simulated"); }

  static HostDevice& device() { return HostDevice::get(); }
};

/// Holds up a stream's later work until `release`, as a long kernel would.
class StreamHold {
 public:
  explicit StreamHold(HostStream& stream) {
    stream.launch([released = released_] { released.wait(); });
  }
  StreamHold(const StreamHold&) = delete;
  StreamHold& operator=(const StreamHold&) = delete;
  ~StreamHold() { release(); }

  void release() const { released_.set(); }

 private:
  Event released_;
};

/// Returns pinned tensors like `tensors`, which hold what `fill` writes.
inline TensorSet pinned_like(const TensorSet& tensors, uint64_t seed = 0) {
  TensorSet made = TensorSet::allocate(tensors.shared_layout(), Location::pinned(*test_device()));
  fill(made, seed);
  return made;
}

/// Queues a copy of one allocation to another, with no other ordering.
inline void queue_copy(Stream& stream, const TensorSet& from, const TensorSet& to) {
  stream.copy(std::array{Run{from.memory().spans()[0].region().start,
                             to.memory().spans()[0].region().start, from.layout().nbytes()}});
}

}  // namespace towline::test
