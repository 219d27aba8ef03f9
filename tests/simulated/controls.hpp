#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

// What the stand-ins export beside NVIDIA's calls.

namespace towline::test {

struct DriverControls {
  std::atomic<uint64_t> launches = 0;
  std::atomic<uint64_t> memcpys = 0;
  /// Events, streams and allocations that have not been destroyed.
  std::atomic<int64_t> live = 0;
  /// A bit for each tenth of a compute capability from 8.0 on that the loaded module has code for.
  std::atomic<uint64_t> architectures = 0;
  /// Whether the default streams say that they are capturing a graph.
  std::atomic<bool> capturing = false;
  /// Whether all memory says that it can be remapped, as expandable segments do.
  std::atomic<bool> remappable = false;
  /// Whether it has no memory left.
  std::atomic<bool> full = false;
  /// How many of the next questions about an address fail.
  std::atomic<int> failing_lookups = 0;

  /// The ordinal of this thread's current context, or -1.
  int (*current)();
  void (*launch)(void* stream, std::function<void()> kernel);
  std::byte* (*resolve)(const void* address, uint64_t size);
};

struct NcclControls {
  std::atomic<uint64_t> operations = 0;
  std::atomic<int64_t> live = 0;
  /// A rank that sends nothing and never finishes starting, and one whose network has failed.
  std::atomic<int> silent = -1;
  std::atomic<int> broken = -1;
};

}  // namespace towline::test

extern "C" {
[[gnu::visibility("default")]] towline::test::DriverControls* towline_driver_controls();
[[gnu::visibility("default")]] towline::test::NcclControls* towline_nccl_controls();
}
