#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace towline {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;

constexpr uint64_t align_down(uint64_t value, uint64_t unit) { return value / unit * unit; }
constexpr uint64_t align_up(uint64_t value, uint64_t unit) {
  return align_down(value + unit - 1, unit);
}

/// Formats a size, as in "512 B" or "4.0 GiB".
std::string format_bytes(uint64_t bytes);

/// Parses a size such as "4096", "20GiB" or "1.5 gb". KB, MB, GB and TB are powers of 1000, and the
/// other units are powers of 1024.
uint64_t parse_bytes(std::string_view spelled);

/// Formats a duration, as in "2.5 s".
std::string format_duration(Duration duration);

/// The longest wait is ten years, which can be added to the clock without overflow.
inline constexpr Duration kLongestWait = std::chrono::hours(10 * 365 * 24);

/// Throws InvalidArgumentError for a negative value or NaN. Larger values than `kLongestWait`,
/// including infinity, become `kLongestWait`.
Duration from_seconds(double seconds);

double to_seconds(Duration duration);

}  // namespace towline
