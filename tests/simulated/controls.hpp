#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

// The stand-ins for NVIDIA's libraries export these controls beside NVIDIA's calls. Tests use them,
// from any thread, to inject faults and to read counts.

namespace towline::test {

struct DriverControls {
  std::atomic<uint64_t> launches = 0;
  std::atomic<uint64_t> memcpys = 0;
  /// This counts the events, streams and allocations that have not been destroyed.
  std::atomic<int64_t> live = 0;
  /// This counts the allocations from cuMemCreate that have been imported.
  std::atomic<uint64_t> imports = 0;
  /// Returns true if the loaded module has machine code that runs on a compute capability, such as
  /// 86.
  bool (*runs_on)(unsigned capability);
  /// While this is false, the GPUs say that they cannot pin a read-only mapping.
  std::atomic<bool> can_pin_read_only = true;
  /// While this is true, the device has no memory left.
  std::atomic<bool> full = false;
  /// This many of the next queries about an address fail.
  std::atomic<int> failing_lookups = 0;

  /// Returns the ordinal of this thread's current context, or -1.
  int (*current)();
  void (*launch)(void* stream, std::function<void()> kernel);
  std::byte* (*resolve)(const void* address, uint64_t size);

  /// Makes a stream capture a graph. The result ends the capture, and returns a function that
  /// replays the graph on that stream.
  std::function<std::function<void()>()> (*capture)(void* stream);

  /// Returns the start of `count` mappings of 2 MiB from cuMemCreate, which last as long as it.
  std::shared_ptr<void> (*create_mappings)(uint64_t count, bool is_exportable);
  /// Puts new memory in place of one such mapping, as an allocator does after it has freed it.
  void (*replace_mapping)(uint64_t address);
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
