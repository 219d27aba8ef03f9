#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

// The log reports events that no caller is there to hear of. Any thread may make these calls.

namespace towline {

enum class LogLevel : uint8_t {
  kInfo,     ///< Something has recovered, or is going as it was asked to.
  kWarning,  ///< Something has failed, or will be slower than it could be.
  kDebug,    ///< The line is one step of a transfer. Such lines are off by default.
};

/// A sink receives one line at a time, with no control character in it. Towline's own threads call
/// it, several at once and with locks held, so it must not block for long or call Towline.
/// Exceptions from it are dropped.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

/// Replaces the process's sink. An empty sink restores the default, which writes to standard error.
/// A call of the old sink may still be under way, so no sink is ever destroyed.
void set_log_sink(LogSink sink);

/// Turns the debug level on or off. It starts on if the environment has `TOWLINE_LOG=debug`.
void set_debug_log(bool on);

void inform(std::string_view message);
void warn(std::string_view message);

}  // namespace towline
