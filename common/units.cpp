#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <iomanip>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/common/units.hpp>

namespace towline {
namespace {

/// Returns the bytes in one `unit`, or zero if the unit is unknown.
double unit_size(std::string unit) {
  std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::tolower(c); });
  if (unit.empty() || unit == "b") return 1;
  const size_t prefix = std::string_view("kmgt").find(unit.front());
  if (prefix == std::string_view::npos) return 0;
  const std::string rest = unit.substr(1);
  if (rest == "b") return std::pow(1000, prefix + 1);
  return rest.empty() || rest == "i" || rest == "ib" ? std::pow(1024, prefix + 1) : 0;
}

}  // namespace

std::string format_bytes(uint64_t bytes) {
  if (bytes < kKiB) return text(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; value >= kKiB; ++unit) value /= kKiB;
  return text(std::fixed, std::setprecision(1), value, ' ', kUnits.at(unit));
}

uint64_t parse_bytes(std::string_view spelled) {
  const std::string_view trimmed = trim(spelled);
  const char* end = trimmed.data() + trimmed.size();
  double number = 0;
  const auto [rest, error] = std::from_chars(trimmed.data(), end, number);
  const double unit = unit_size(std::string(trim({rest, end})));
  const bool in_range = number >= 0 && number * unit < 0x1p63;
  if (error != std::errc{} || unit == 0 || !in_range) {
    throw InvalidArgumentError(quote(spelled), " is not a size (try 512MiB or 20GB)");
  }
  return static_cast<uint64_t>(number * unit);
}

std::string format_duration(Duration duration) {
  return text(std::setprecision(3), to_seconds(duration), " s");
}

Duration from_seconds(double seconds) {
  if (std::isnan(seconds) || seconds < 0) {
    throw InvalidArgumentError("a time limit must be zero or more seconds, not ", seconds);
  }
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::min(seconds, to_seconds(kLongestWait))));
}

double to_seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace towline
