#include <towline/engine/model/guard_of.hpp>
#include <towline/engine/reload/layer_loader.hpp>
#include <towline/engine/reload/load_into.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// Gives memory to the tensors that are on `meta`, and calls `fill`. If that throws, those tensors
/// go back to `meta`.
void fill_off_meta(const NamedTensors& tensors, std::optional<Location> location,
                   const std::function<void()>& fill) {
  const NamedTensors on_meta = only_on_meta(tensors);
  if (!on_meta.empty()) {
    const TensorSet memory = TensorSet::allocate(
        pack_layout(describe(on_meta)), location ? *location : Location::on(device_of(tensors)));
    rebind(on_meta, memory.layout(), place(memory));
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
               std::optional<Location> location, const std::function<void()>& when_loaded) {
  const bool needs_buffers = options.cast || options.transform || !options.formulas.empty();
  LayerLoader loader(weights, find_layers(model, weights, options, needs_buffers), options);
  loader.prepare();
  const std::shared_ptr<ModelGuard> guard = guard_of(model);
  ModelGuard::ChangeScope change(*guard);
  guard->ledger()->note_skipped(options.skip);
  change.shut();
  const auto mark_torn = [&](const Layer& /*layer*/) {
    guard->ledger()->set_fault(
        "a pull into the model failed part-way, so its weights mix two "
        "versions (load all of it again)");
  };
  fill_off_meta(model.all(), location, [&] { loader.run({.on_touch = mark_torn}); });
  if (when_loaded) when_loaded();
  guard->ledger()->reset(0);
}

void read_into(const Source& source, const NamedTensors& tensors,
               std::optional<Location> location) {
  check_can_fill(source, describe(tensors));
  fill_off_meta(tensors, location, [&] { source.read(borrow(tensors), std::nullopt).finish(); });
}

}  // namespace towline
