#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

// What happens where no caller is there to hear of it. Any thread may make these calls.

namespace towline {

enum class LogLevel : uint8_t {
  kInfo,     ///< Something has mended, or is going as it was asked to.
  kWarning,  ///< Something has failed, or will be slower than it could be.
  kDebug,    ///< One step of a transfer. These are off unless they are asked for.
};

/// Takes one line, with no control character in it. Towline's own threads call it, several at once
/// and with locks held: it must not block for long, or call Towline. What it throws is dropped.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

/// Replaces the process's sink. An empty one is the default, which writes to standard error.
/// A call of the old sink may still be under way, so no sink is ever destroyed.
void set_log_sink(LogSink sink);

/// Turns the debug level on or off. It starts on if the environment has `TOWLINE_LOG=debug`.
void set_debug_log(bool on);

void inform(std::string_view message);
void warn(std::string_view message);

}  // namespace towline
