#include <towline/engine/model_state.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>

namespace towline {

NamedTensors ModelState::all() const {
  NamedTensors tensors = parameters;
  tensors.insert(tensors.end(), buffers.begin(), buffers.end());
  return tensors;
}

NamedTensors ModelState::named_as_in(const Layout& source) const {
  NamedTensors tensors = all();
  if (prefix.empty()) return tensors;
  const std::string lead = prefix + '.';
  for (auto& [name, tensor] : tensors) {
    std::string other = name.starts_with(lead) ? name.substr(lead.size()) : lead + name;
    if (source.find(name) == nullptr && source.find(other) != nullptr) name = std::move(other);
  }
  return tensors;
}

void check_can_fill(const Source& source, const Layout& wanted) {
  attempt([&] { plan_copy(source.layout(), wanted); })
      .within(text("cannot load from ", source.describe()))
      .check();
}

void load_into(const Source& source, const ModelState& model, std::optional<Location> location) {
  const NamedTensors tensors = model.named_as_in(source.layout());
  check_can_fill(source, describe(tensors));
  NamedTensors in_place;
  NamedTensors on_meta;
  for (const auto& named : tensors) (named.second.is_meta() ? on_meta : in_place).push_back(named);

  if (!on_meta.empty()) {
    const Location where = location ? *location : Location::on(device_of(in_place));
    const TensorSet pulled = source.pull(describe(on_meta), where);
    rebind(on_meta, pulled.layout(), place(pulled));
  }
  if (in_place.empty()) return;
  note_change(in_place);
  source.read(borrow(in_place), std::nullopt).finish();
}

}  // namespace towline
