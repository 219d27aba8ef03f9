#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace towline {

/// The arguments, streamed one after another.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

/// `raw` with its control characters escaped, so that it cannot forge a line or drive a terminal.
std::string printable(std::string_view raw);

/// A name or path that a user chose, printable and in quotes.
std::string quote(std::string_view raw);

/// `raw` without the white space around it.
std::string_view trim(std::string_view raw);

/// The items of a list such as "a, b", trimmed, and without the empty ones.
std::vector<std::string> split_list(std::string_view list);

/// What an `errno` value means.
std::string errno_text(int number);

/// An environment variable's value; empty when it is not set.
std::string environment(const std::string& name);

}  // namespace towline
