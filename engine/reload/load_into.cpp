#include <towline/engine/reload/intake.hpp>
#include <towline/engine/reload/load_into.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// Gives memory to the tensors that are on `meta`, and takes it back if `fill` throws.
void fill_off_meta(const NamedTensors& tensors, std::optional<Location> location,
                   const std::function<void()>& fill) {
  const NamedTensors on_meta = only_on_meta(tensors);
  if (!on_meta.empty()) {
    const TensorSet room = TensorSet::allocate(
        pack_layout(describe(on_meta)), location ? *location : Location::on(device_of(tensors)));
    rebind(on_meta, room.layout(), place(room));
  }
  try {
    fill();
  } catch (...) {
    rebind_to_meta(on_meta);
    throw;
  }
}

}  // namespace

void load_into(const Weights& weights, const ModelState& model, const LoadOptions& options,
               std::optional<Location> location) {
  const bool needs_buffers = options.cast || options.transform || !options.formulas.empty();
  Intake intake(weights, find_layers(model, weights, options, needs_buffers), options);
  intake.prepare();
  Intake::Observer nobody;
  fill_off_meta(model.all(), location, [&] { intake.run(nobody); });
}

void read_into(const Source& source, const NamedTensors& tensors,
               std::optional<Location> location) {
  check_can_fill(source, describe(tensors));
  fill_off_meta(tensors, location, [&] {
    note_change(tensors);
    source.read(borrow(tensors), std::nullopt).finish();
  });
}

}  // namespace towline
