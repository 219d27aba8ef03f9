#include "progress_bar.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <condition_variable>
#include <iomanip>
#include <iostream>

#include <towline/common/log.hpp>
#include <towline/common/system.hpp>
#include <towline/common/text.hpp>

namespace towline::cli {
namespace {

constexpr std::string_view kClearLine = "\x1b[K";

size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string step) : step_(std::move(step)) {
  if (::isatty(STDERR_FILENO) == 0 || environment("TERM") == "dumb") return;
  set_log_sink([](LogLevel /*level*/, std::string_view message) {
    std::cerr << text(kClearLine, "towline: ", message, '\n');
  });
  progress_ = std::make_shared<Progress>();
  ticker_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!never.wait_for(lock, stop, std::chrono::milliseconds(100),
                           [&] { return stop.stop_requested(); })) {
      draw('\r');
    }
  });
}

ProgressBar::~ProgressBar() {
  if (!progress_) return;
  ticker_ = {};
  draw('\n');
  set_log_sink({});
}

void ProgressBar::draw(char end) const {
  constexpr uint64_t kCells = 20;
  const uint64_t done = progress_->done;
  const uint64_t total = std::max<uint64_t>(progress_->total, done);
  if (total == 0) return;
  const uint64_t filled = done * kCells / total;
  const auto rate =
      static_cast<uint64_t>(static_cast<double>(done) / to_seconds(Clock::now() - began_));
  const std::string line =
      text(std::left, std::setw(8), step_, '[', std::string(filled, '#'),
           std::string(kCells - filled, ' '), "] ", std::right, std::setw(3), done * 100 / total,
           "% of ", format_bytes(total), ", ", format_bytes(rate), "/s");
  std::cerr << text(line.substr(0, terminal_width() - 1), kClearLine, end);
}

}  // namespace towline::cli
