#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace towline {

/// Nothing unless all of `digits` is a number that the type can hold.
template <class Number>
std::optional<Number> to_number(std::string_view digits) {
  Number number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc{} || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

}  // namespace towline
