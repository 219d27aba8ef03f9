#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace towline {

/// Returns the arguments streamed one after another. The program's locale has no effect.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.exceptions(std::ios::badbit);  // A failed allocation must throw, and not cut the text short.
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// Returns `raw` with its control characters escaped, so that it cannot forge a line or drive a
/// terminal.
std::string printable(std::string_view raw);

/// Returns a name or path that a user chose, made printable and put in quotes.
std::string quote(std::string_view raw);

}  // namespace towline
