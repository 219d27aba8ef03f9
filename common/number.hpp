#pragma once

#include <charconv>
#include <concepts>
#include <optional>
#include <string_view>

namespace towline {

/// Nothing unless all of `digits` is a number that the type can hold.
/// An integer may be given a `base`.
template <class Number>
std::optional<Number> to_number(std::string_view digits, std::same_as<int> auto... base) {
  Number number{};
  const auto [end, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  if (error != std::errc{} || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

}  // namespace towline
