#include <strings.h>

#include <atomic>
#include <cstdlib>
#include <iostream>

#include <towline/common/debug.hpp>
#include <towline/common/error.hpp>
#include <towline/common/log.hpp>

namespace towline {
namespace {

/// The sinks form a list without a lock, because a fork could leave a lock held.
struct InstalledSink {
  LogSink sink;
  const InstalledSink* replaced = nullptr;
};

std::atomic<const InstalledSink*> newest_sink = nullptr;

void log_at(LogLevel level, std::string_view message) {
  const std::string line = printable(message);
  if (const InstalledSink* installed = newest_sink; installed != nullptr && installed->sink) {
    static_cast<void>(attempt([&] { installed->sink(level, line); }));
  } else {
    std::cerr << text("towline: ", line, '\n');
  }
}

bool environment_asks_for_debug() noexcept {
  const char* level = std::getenv("TOWLINE_LOG");
  if (level == nullptr || *level == '\0') return false;
  if (::strcasecmp(level, "debug") == 0) return true;
  static_cast<void>(attempt([&] {
    warn(text("TOWLINE_LOG is ignored: it must be debug or empty, not ", quote(level)));
  }));
  return false;
}

}  // namespace

std::atomic<bool> debug_log_is_on = environment_asks_for_debug();

void set_debug_log(bool on) { debug_log_is_on.store(on, std::memory_order_relaxed); }

void write_debug_line(std::string_view message) { log_at(LogLevel::kDebug, message); }

void set_log_sink(LogSink sink) {
  auto* const installed = new InstalledSink{std::move(sink)};  // NOLINT(*-owning-memory)
  installed->replaced = newest_sink.exchange(installed);
}

void inform(std::string_view message) { log_at(LogLevel::kInfo, message); }

void warn(std::string_view message) { log_at(LogLevel::kWarning, message); }

}  // namespace towline
