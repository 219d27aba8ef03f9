#include <cerrno>
#include <cstdlib>
#include <system_error>

#include <towline/common/text.hpp>

namespace towline {

std::string printable(std::string_view raw) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string out;
  for (const char c : raw) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      out += {'\\', 'x', kHex[byte / 16], kHex[byte % 16]};
    } else {
      out += c;
    }
  }
  return out;
}

std::string quote(std::string_view raw) { return text('\'', printable(raw), '\''); }

std::string_view trim(std::string_view raw) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = raw.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return raw.substr(first, raw.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items;
  std::istringstream in{std::string(list)};
  for (std::string item; std::getline(in, item, ',');) {
    if (!trim(item).empty()) items.emplace_back(trim(item));
  }
  return items;
}

std::string errno_text(int number) {
  return std::generic_category().message(number) + (number == EMFILE ? " (raise `ulimit -n`)" : "");
}

std::string environment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

}  // namespace towline
