#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace towline {

/// The arguments, streamed one after another, whatever the program's locale.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.exceptions(std::ios::badbit);  // Otherwise a failed allocation would cut the text short.
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// `raw` with its control characters escaped, so that it cannot forge a line or drive a terminal.
std::string printable(std::string_view raw);

/// A name or path that a user chose, printable and in quotes.
std::string quote(std::string_view raw);

}  // namespace towline
