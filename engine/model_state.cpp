#include <towline/engine/model_state.hpp>
#include <towline/storage/layout/planner.hpp>

namespace towline {

NamedTensors ModelState::all() const {
  NamedTensors tensors = parameters;
  tensors.insert(tensors.end(), buffers.begin(), buffers.end());
  return tensors;
}

NamedTensors ModelState::named_as_in(const Layout& source) const {
  NamedTensors tensors = all();
  if (prefix.empty()) return tensors;
  for (auto& [name, tensor] : tensors) {
    std::string other = toggle_prefix(name, prefix);
    if (source.find(name) == nullptr && source.find(other) != nullptr) name = std::move(other);
  }
  return tensors;
}

std::string toggle_prefix(const std::string& name, const std::string& prefix) {
  const std::string lead = prefix + '.';
  return name.starts_with(lead) ? name.substr(lead.size()) : lead + name;
}

void check_can_fill(const Source& source, const Layout& wanted) {
  attempt([&] { plan_copy(source.layout(), wanted); })
      .within("cannot load from ", source.describe())
      .check();
}

}  // namespace towline
