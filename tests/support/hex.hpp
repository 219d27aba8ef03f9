#pragma once

#include <string>
#include <string_view>

namespace towline::test {

/// Returns the bytes that pairs of hexadecimal digits spell. Spaces between the pairs are ignored.
inline std::string from_hex(std::string_view digits) {
  std::string bytes;
  for (size_t at = 0; (at = digits.find_first_not_of(' ', at)) != std::string_view::npos; at += 2) {
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(at, 2)), nullptr, 16));
  }
  return bytes;
}

}  // namespace towline::test
