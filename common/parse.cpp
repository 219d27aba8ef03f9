#include <sstream>

#include <towline/common/parse.hpp>

namespace towline {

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

}  // namespace towline
