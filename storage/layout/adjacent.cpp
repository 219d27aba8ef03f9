#include <unordered_set>

#include <towline/common/error.hpp>
#include <towline/storage/layout/adjacent.hpp>

namespace towline {

Adjacent find_adjacent(const std::vector<Layout::Entry>& entries, const Adjacent& patterns) {
  if (patterns.empty()) return {};
  std::unordered_set<std::string_view> names;
  for (const Layout::Entry& entry : entries) names.insert(entry.name);

  Adjacent lists;
  for (const std::vector<std::string>& pattern : patterns) {
    if (pattern.size() < 2) throw InvalidArgumentError("it takes two names to be adjacent");
    const size_t found_before = lists.size();
    for (const auto& [name, view] : entries) {
      if (!name.ends_with(pattern.front())) continue;
      const std::string module = name.substr(0, name.size() - pattern.front().size());
      if (!module.empty() && !module.ends_with('.')) continue;
      std::vector<std::string>& list = lists.emplace_back();
      for (const std::string& ending : pattern) {
        if (names.contains(list.emplace_back(module + ending))) continue;
        throw NotFoundError("there is no tensor ", quote(list.back()), " to put beside ",
                            quote(name));
      }
    }
    if (lists.size() == found_before) {
      throw NotFoundError("no tensor's name ends in ", quote(pattern.front()));
    }
  }
  return lists;
}

}  // namespace towline
