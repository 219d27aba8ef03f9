#include <algorithm>

#include <towline/engine/model/block_index.hpp>
#include <towline/engine/model/source_checks.hpp>
#include <towline/engine/reload/layers.hpp>
#include <towline/storage/tensor/borrow.hpp>

namespace towline {
namespace {

std::string_view module_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? name.size() : dot);
}

std::string_view up_to_a_number(std::string_view name) {
  for (size_t start = 0, dot = name.find('.'); dot != std::string_view::npos;
       start = dot + 1, dot = name.find('.', start)) {
    if (dot > start && name.find_first_not_of("0123456789", start) == dot)
      return name.substr(0, dot);
  }
  return module_of(name);
}

void fill_in_names(std::vector<Excerpt>& parts, const std::string& name) {
  for (Excerpt& part : parts) {
    if (part.name.empty() && part.parts.empty()) part.name = name;
    fill_in_names(part.parts, name);
  }
}

/// Returns true if both lists make the same cuts, whichever tensors they cut.
bool cut_alike(const std::vector<Excerpt>& first, const std::vector<Excerpt>& second) {
  return std::ranges::equal(first, second, [](const Excerpt& one, const Excerpt& other) {
    return one.cuts == other.cuts && one.dim == other.dim && one.stacks == other.stacks &&
           cut_alike(one.parts, other.parts);
  });
}

/// Checks a load's options against the model and the source, and groups the tensors into layers.
class LayerGrouper {
 public:
  LayerGrouper(const ModelState& model, const Source& source, const LoadOptions& options)
      : source_(source.layout()),
        options_(options),
        layout_(describe(model.all())),
        asked_(model.named_as_in(source_)),
        wanted_(asked_.size(), true),
        leaders_(asked_.size()) {
    // A lone tensor needs no name on either side, as in the planner.
    if (asked_.size() == 1 && source_.entries().size() == 1 &&
        (name(0).empty() || source_.entries()[0].name.empty())) {
      asked_[0].first = source_.entries()[0].name;
    }
    for (const auto& [tensor, slices] : options.recipes.entries()) {
      if (layout_.find(tensor) != nullptr) continue;
      throw NotFoundError("there is a slice for ", quote(tensor), ", but no such tensor to fill");
    }
    if (!model.matched && options.recipes.entries().empty() && options.formulas.empty() &&
        options.skip.empty()) {
      if (options.strict) check_all_used(source, model);
      check_ties(source, asked_, layout_);
    }
    for (const std::string& pattern : options.skip) {
      for (const size_t index : entries_named(layout_, pattern)) wanted_[index] = false;
    }
    for (size_t index = 0; index < leaders_.size(); ++index) leaders_[index] = index;
    for (const Layout::Extent& extent : layout_.extents()) join(extent);
  }

  std::vector<Layer> run(bool apart) {
    const BlockIndex blocks(options_.blocks);
    std::vector<Layer> layers;
    std::unordered_map<std::string_view, size_t> numbers;
    for (size_t index = 0; index < asked_.size(); ++index) {
      if (!wanted_[index]) continue;
      const std::string_view path = apart ? path_of(name(leaders_[index]), blocks) : "";
      const auto [number, added] = numbers.emplace(path, layers.size());
      if (added) layers.push_back({std::string(path)});
      add(layers[number->second], index);
    }
    return layers;
  }

 private:
  const std::string& name(size_t index) const { return layout_.entries()[index].name; }
  const View& view(size_t index) const { return layout_.entries()[index].view; }

  const Recipe* recipe(size_t index) const {
    const Recipes::Entry* found = options_.recipes.find(name(index), index);
    return found == nullptr ? nullptr : &found->second;
  }

  std::string_view path_of(std::string_view tensor, const BlockIndex& blocks) const {
    if (options_.blocks.empty()) return up_to_a_number(tensor);
    const std::optional<size_t> block = blocks.block_of(tensor);
    return block ? options_.blocks[*block] : module_of(tensor);
  }

  /// Puts tensors that share bytes in the layer of the first of them. A tied tensor is loaded under
  /// only one of its names, which is the one with the highest priority.
  void join(const Layout::Extent& extent) {
    if (extent.entries.size() == 1) return;
    const size_t leader = std::ranges::min(extent.entries);
    const auto priority = [&](size_t index) {
      return std::tuple(bool{wanted_[index]}, is_stated(index),
                        options_.formulas.contains(name(index)),
                        source_.find(asked_[index].first) != nullptr, ~index);
    };
    for (const size_t index : extent.entries) {
      leaders_[index] = leader;
      for (const size_t other : extent.entries) {
        if (!wanted_[index] || view(other) != view(index) || priority(other) <= priority(index))
          continue;
        if (is_stated(index) && (recipe(index)->dim != recipe(other)->dim ||
                                 !cut_alike(recipe(index)->parts, recipe(other)->parts))) {
          throw MismatchError(quote(name(other)), " and ", quote(name(index)),
                              " are tied, but their slices differ");
        }
        wanted_[index] = false;
      }
    }
  }

  bool is_stated(size_t index) const {
    return recipe(index) != nullptr && !recipe(index)->parts.empty();
  }

  void add(Layer& layer, size_t index) const {
    const auto& [asked, tensor] = asked_[index];
    layer.tensors.emplace_back(asked, tensor);
    layer.names.push_back(name(index));
    layer.nbytes += view(index).numel() * view(index).dtype.size();
    if (const auto formula = options_.formulas.find(name(index));
        formula != options_.formulas.end()) {
      layer.formulas[asked] = formula->second;
    } else if (const Recipe* stated = recipe(index)) {
      fill_in_names((layer.recipes[asked] = *stated).parts, asked);
    }
  }

  const Layout& source_;
  const LoadOptions& options_;
  const Layout layout_;
  NamedTensors asked_;
  std::vector<bool> wanted_;
  std::vector<size_t> leaders_;
};

}  // namespace

Layer Layer::only(std::span<const size_t> indices) const {
  Layer part{.name = name, .nbytes = nbytes};
  for (const size_t index : indices) {
    const std::string& asked = part.tensors.emplace_back(tensors[index]).first;
    part.names.push_back(names[index]);
    if (const Recipes::Entry* recipe = recipes.find(asked)) part.recipes[asked] = recipe->second;
    if (const auto formula = formulas.find(asked); formula != formulas.end())
      part.formulas.insert(*formula);
  }
  return part;
}

std::vector<Layer> find_layers(const ModelState& model, const Source& source,
                               const LoadOptions& options, bool apart) {
  return LayerGrouper(model, source, options).run(apart);
}

}  // namespace towline
