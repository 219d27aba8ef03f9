#include <algorithm>
#include <unordered_set>

#include <towline/common/log.hpp>
#include <towline/engine/model/source_checks.hpp>

namespace towline {
namespace {

bool is_index(std::string_view component) {
  return !component.empty() && component.find_first_not_of("0123456789") == std::string_view::npos;
}

/// The modules that a model's tensor names imply. A module's path ends in a dot, and the root's
/// path is empty.
class ModuleTree {
 public:
  explicit ModuleTree(const std::vector<std::string>& names) {
    for (const std::string_view name : names) {
      size_t start = 0;
      for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', start)) {
        ModuleNode& node = modules_[name.substr(0, start)];
        node.has_children = true;
        node.is_stack |= is_index(name.substr(start, dot - start));
        start = dot + 1;
      }
      modules_[name.substr(0, start)].tensors.push_back(name.substr(start));
    }
  }

  bool has_place_for(std::string_view name) const {
    for (size_t start = 0;;) {
      const auto found = modules_.find(name.substr(0, start));
      if (found == modules_.end()) return false;
      const ModuleNode& node = found->second;
      const size_t dot = name.find('.', start);
      const std::string_view next = name.substr(start, dot - start);
      const auto is_extended = [&](std::string_view tensor) { return next.starts_with(tensor); };
      if (dot == name.npos) {
        return !node.has_children || std::ranges::any_of(node.tensors, is_extended);
      }
      if ((node.is_stack && is_index(next)) || std::ranges::count(node.tensors, next) != 0) {
        return true;
      }
      start = dot + 1;
    }
  }

 private:
  struct ModuleNode {
    bool has_children = false;
    bool is_stack = false;
    std::vector<std::string_view> tensors;
  };

  std::unordered_map<std::string_view, ModuleNode> modules_;
};

std::vector<std::string> names_in(const NamedTensors& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

bool have_equal_values(const Source& source, const Layout::Entry& first,
                       const Layout::Entry& second) {
  if (first.view == second.view) return true;
  if (first.view.dtype != second.view.dtype || first.view.shape != second.view.shape) return false;
  const View row_major = View::contiguous(first.view.dtype, first.view.shape);
  const TensorSet both =
      source.pull(pack_separately({{first.name, row_major}, {second.name, row_major}}));
  return std::ranges::equal(both.bytes(first.name), both.bytes(second.name));
}

}  // namespace

void check_unused(const Source& source, const std::vector<std::string>& unused,
                  const std::vector<std::string>& names, const std::string& prefix) {
  if (unused.empty()) return;
  const ModuleTree model(names);
  std::vector<std::string> dropped;
  for (const std::string& name : unused) {
    if (model.has_place_for(name) ||
        (!prefix.empty() && model.has_place_for(toggle_prefix(name, prefix)))) {
      dropped.push_back(name);
    }
  }
  if (dropped.empty()) return;
  throw MismatchError(source.describe(), " has ", quote(dropped.front()),
                      dropped.size() > 1 ? text(" and ", dropped.size() - 1, " more like it") : "",
                      ", which the model would drop although it has that stack or layer (if a ",
                      "part of the checkpoint is wanted, set `strict` to false)");
}

void check_all_used(const Source& source, const ModelState& model) {
  const std::vector<std::string> asked = names_in(model.named_as_in(source.layout()));
  const std::unordered_set<std::string_view> used(asked.begin(), asked.end());
  if (used.contains("")) return;  // A lone tensor needs no name.
  std::vector<std::string> unused;
  for (const auto& [name, view] : source.layout().entries()) {
    if (!name.empty() && !used.contains(name)) unused.push_back(name);
  }
  check_unused(source, unused, names_in(model.all()), model.prefix);
  if (unused.empty()) return;
  inform(text("the model has no use for ", unused.size(), " tensors of ", source.describe(),
              ", such as ", quote(unused.front())));
}

void check_ties(const Source& source, const NamedTensors& tensors, const Layout& layout) {
  for (const Layout::Extent& extent : layout.extents()) {
    if (extent.entries.size() == 1) continue;
    std::vector<std::pair<View, const Layout::Entry*>> seen;
    for (const size_t index : extent.entries) {
      const View& view = layout.entries()[index].view;
      const Layout::Entry* stored = source.layout().find(tensors[index].first);
      if (stored == nullptr) continue;
      const auto twin = std::ranges::find(seen, view, &decltype(seen)::value_type::first);
      if (twin == seen.end()) {
        seen.emplace_back(view, stored);
      } else if (!have_equal_values(source, *twin->second, *stored)) {
        throw MismatchError(quote(twin->second->name), " and ", quote(stored->name),
                            " are tied in the model, but differ in ", source.describe(),
                            " (untie them first)");
      }
    }
  }
}

}  // namespace towline
