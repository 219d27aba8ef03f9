#pragma once

#include <charconv>
#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// These functions parse options, addresses and file names for every layer. Any thread may call
// them.

namespace towline {

/// Returns `raw` without the white space around it.
std::string_view trim(std::string_view raw);

/// Returns the items of a list such as "a, b", trimmed. Empty items are dropped.
std::vector<std::string> split_list(std::string_view list);

/// Parses a number. Returns nothing unless all of `digits` is a number that the type can hold. An
/// integer may be given a `base`.
template <class Number>
std::optional<Number> to_number(std::string_view digits, std::same_as<int> auto... base) {
  Number number{};
  const auto [end, error] =
      std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  if (error != std::errc{} || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

}  // namespace towline
