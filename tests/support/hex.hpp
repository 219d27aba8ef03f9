#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include <towline/common/codec.hpp>

namespace towline::test {

/// Returns the bytes that pairs of hexadecimal digits spell. Spaces between the pairs are ignored.
inline std::string from_hex(std::string_view digits) {
  std::string bytes;
  for (size_t at = 0; (at = digits.find_first_not_of(' ', at)) != std::string_view::npos; at += 2) {
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(at, 2)), nullptr, 16));
  }
  return bytes;
}

/// Expects `message` to be encoded as `hex`, and the decoding of those bytes to lose nothing.
template <class Message>
void expect_encoding(const Message& message, std::string_view hex) {
  const std::string bytes = from_hex(hex);
  EXPECT_EQ(encode(message), bytes);
  EXPECT_EQ(encode(decode<Message>(bytes)), bytes);
}

}  // namespace towline::test
