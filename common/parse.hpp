#pragma once

#include <charconv>
#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace towline {

/// `raw` without the white space around it.
std::string_view trim(std::string_view raw);

/// The items of a list such as "a, b", trimmed, and without the empty ones.
std::vector<std::string> split_list(std::string_view list);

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
