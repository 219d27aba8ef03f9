#include <towline/engine/reload/intake.hpp>
#include <towline/engine/reload/load_into.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {

void load_into(const Weights& weights, const ModelState& model, const LoadOptions& options,
               std::optional<Location> location) {
  const bool needs_buffers = options.cast || options.transform;
  Intake intake(weights, find_layers(model, weights.layout(), options, needs_buffers), options);
  intake.prepare();
  const NamedTensors tensors = model.all();
  const NamedTensors on_meta = only_on_meta(tensors);
  if (!on_meta.empty()) {
    const TensorSet room = TensorSet::allocate(
        pack_layout(describe(on_meta)), location ? *location : Location::on(device_of(tensors)));
    rebind(on_meta, room.layout(), place(room));
  }
  try {
    Intake::Observer nobody;
    intake.run(nobody);
  } catch (...) {
    rebind_to_meta(on_meta);
    throw;
  }
}

}  // namespace towline
