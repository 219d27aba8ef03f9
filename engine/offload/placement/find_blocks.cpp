#include <map>
#include <set>

#include <towline/engine/model/block_index.hpp>
#include <towline/engine/offload/blocks.hpp>

namespace towline {

std::vector<std::string> find_blocks(std::span<const ModuleInfo> modules) {
  // Siblings differ only in a final number, as "h.3" and "h.4" do.
  const auto family = [](const ModuleInfo& module) {
    return std::pair(module.path.substr(0, module.path.find_last_not_of("0123456789") + 1),
                     module.type);
  };
  const auto is_numbered = [&](const ModuleInfo& module) {
    const std::string stem = family(module).first;
    return stem.empty() || stem.ends_with('.');
  };
  std::map<std::pair<std::string, std::string>, size_t> sizes;
  for (const ModuleInfo& module : modules) ++sizes[family(module)];

  std::set<std::string_view> callable;
  for (const ModuleInfo& module : modules) callable.insert(module.path);

  std::set<std::string, std::less<>> chosen;
  std::set<std::string> stacks;
  for (const ModuleInfo& module : modules) {
    if (!is_numbered(module) || sizes[family(module)] == 1) continue;
    chosen.insert(module.path);
    stacks.insert(family(module).first);
  }
  // A member of a list is a block even without a sibling like it. But a member that holds a stack
  // may be most of the model, so it is taken whole only if its own list has repeated members too.
  const bool has_repeats = !chosen.empty();
  for (const ModuleInfo& module : modules) {
    const std::string list = family(module).first;
    const bool is_listed = !list.empty() && !callable.contains(list.substr(0, list.size() - 1));
    const auto inner = stacks.lower_bound(module.path + '.');
    const bool holds_stack = inner != stacks.end() && inner->starts_with(module.path + '.');
    if (is_numbered(module) && (is_listed || !has_repeats) &&
        (!holds_stack || stacks.contains(list))) {
      chosen.insert(module.path);
    }
  }
  std::vector<std::string> blocks;
  for (const ModuleInfo& module : modules) {
    if (chosen.contains(module.path) && find_ancestor(chosen, module.path) == chosen.end()) {
      blocks.push_back(module.path);
    }
  }
  return blocks;
}

}  // namespace towline
