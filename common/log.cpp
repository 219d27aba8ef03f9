#include <atomic>
#include <iostream>

#include <towline/common/error.hpp>
#include <towline/common/log.hpp>

namespace towline {
namespace {

/// A list without a lock, which a fork could leave held.
struct Installed {
  LogSink sink;
  const Installed* replaced = nullptr;
};

std::atomic<const Installed*> newest_sink = nullptr;

void log_at(LogLevel level, std::string_view message) {
  const std::string line = printable(message);
  if (const Installed* installed = newest_sink; installed != nullptr && installed->sink) {
    static_cast<void>(attempt([&] { installed->sink(level, line); }));
  } else {
    std::cerr << text("towline: ", line, '\n');
  }
}

}  // namespace

void set_log_sink(LogSink sink) {
  auto* const installed = new Installed{std::move(sink)};  // NOLINT(*-owning-memory)
  installed->replaced = newest_sink.exchange(installed);
}

void inform(std::string_view message) { log_at(LogLevel::kInfo, message); }

void warn(std::string_view message) { log_at(LogLevel::kWarning, message); }

}  // namespace towline
