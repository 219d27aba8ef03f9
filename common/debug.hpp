#pragma once

#include <atomic>

#include <towline/common/error.hpp>

// The debug log follows each transfer step by step. The transport's initiator, target and backends
// write to it through the macros below, from any thread.

namespace towline {

/// True while debug lines are wanted. `TOWLINE_LOG=debug` and `set_debug_log` turn it on.
extern std::atomic<bool> debug_log_is_on;

void write_debug_line(std::string_view message);

template <class MakeLine>
[[gnu::cold, gnu::noinline]] void log_debug(const MakeLine& make_line) noexcept {
  static_cast<void>(attempt([&] { write_debug_line(make_line()); }));
}

}  // namespace towline

/// Logs `text(...)` at the debug level, and never throws. While that level is off, it costs one
/// load and one branch, and its arguments are not evaluated.
#define TOWLINE_DEBUG(...)                                                       \
  do {                                                                           \
    if (::towline::debug_log_is_on.load(std::memory_order_relaxed)) [[unlikely]] \
      ::towline::log_debug([&] { return ::towline::text(__VA_ARGS__); });        \
  } while (false)

/// Logs one step of the transfer whose `Job::trace_id` is `id`. A transfer that began while the
/// debug log was off has the id 0, and logs nothing.
#define TOWLINE_TRACE(id, ...)                           \
  do {                                                   \
    if ((id) != 0) [[unlikely]]                          \
      TOWLINE_DEBUG("transfer ", id, ": ", __VA_ARGS__); \
  } while (false)
