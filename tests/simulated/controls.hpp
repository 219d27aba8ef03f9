#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

// The stand-ins for NVIDIA's libraries export these controls beside NVIDIA's calls. Tests use them,
// from any thread, to inject faults and to read counts.

namespace towline::test {

struct DriverControls {
  std::atomic<uint64_t> launches = 0;
  std::atomic<uint64_t> memcpys = 0;
  /// This counts the events, streams and allocations that have not been destroyed.
  std::atomic<int64_t> live = 0;
  /// This has a bit for each compute capability that the loaded module has code for, in tenths from
  /// 8.0.
  std::atomic<uint64_t> architectures = 0;
  /// While this is true, the default streams say that they are capturing a graph.
  std::atomic<bool> capturing = false;
  /// While this is true, all memory says that it can be remapped, as expandable segments do.
  std::atomic<bool> remappable = false;
  /// While this is true, the device has no memory left.
  std::atomic<bool> full = false;
  /// This many of the next queries about an address fail.
  std::atomic<int> failing_lookups = 0;

  /// Returns the ordinal of this thread's current context, or -1.
  int (*current)();
  void (*launch)(void* stream, std::function<void()> kernel);
  std::byte* (*resolve)(const void* address, uint64_t size);
};

struct NcclControls {
  std::atomic<uint64_t> operations = 0;
  std::atomic<int64_t> live = 0;
  /// The `silent` rank sends nothing and never finishes starting. The network of the `broken` rank
  /// has failed.
  std::atomic<int> silent = -1;
  std::atomic<int> broken = -1;
};

}  // namespace towline::test

extern "C" {
[[gnu::visibility("default")]] towline::test::DriverControls* towline_driver_controls();
[[gnu::visibility("default")]] towline::test::NcclControls* towline_nccl_controls();
}
