#include <algorithm>
#include <atomic>
#include <utility>

#include <towline/engine/model/guard_of.hpp>
#include <towline/engine/reload/layer_loader.hpp>
#include <towline/engine/reload/reloader.hpp>
#include <towline/engine/reload/sparse_update.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/placement.hpp>

namespace towline {
namespace {

std::atomic<uint64_t> reloaders_made = 0;

/// Enters the layers in the ledger, and returns those that do not hold `stamp` from a failed
/// reload.
std::vector<Layer> layers_to_load(ModelGuard& guard, std::vector<Layer> layers,
                                  Ledger::Stamp stamp) {
  std::vector<std::string> names;
  names.reserve(layers.size());
  for (const Layer& layer : layers) names.push_back(layer.name);
  const std::vector<bool> is_wanted = guard.ledger()->begin(names, stamp);
  std::vector<Layer> wanted;
  for (size_t index = 0; index < layers.size(); ++index) {
    if (is_wanted[index]) wanted.push_back(std::move(layers[index]));
  }
  return wanted;
}

/// The second copy of a model's layers, which a staged reload fills while passes go on.
struct StagedLayers {
  /// Points each of `layers` at new tensors on the same device, and remembers the model's own.
  void redirect(std::vector<Layer>& layers) {
    for (Layer& layer : layers) {
      const Location where = Location::scratch(to_device(layer.tensors.front().second.device()));
      const TensorSet& copy =
          copies.emplace_back(TensorSet::allocate(pack_layout(describe(layer.tensors)), where));
      live.push_back(
          {layer.name, std::exchange(layer.tensors, make_tensors(copy.layout(), place(copy)))});
      nbytes += copy.memory().size();
    }
  }

  /// Gives the second copy the values that the model has now, for changes to be applied to. Returns
  /// false for a streamed model, whose tensors move while passes run.
  bool copy_from_model() const {
    for (const Layer& layer : live) {
      for (const auto& [name, tensor] : layer.tensors) {
        const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
        if (dynamic_cast<const MovableStorage*>(storage) != nullptr) return false;
      }
    }
    for (size_t index = 0; index < live.size(); ++index)
      borrow(live[index].tensors).copy_to(copies[index]);
    return true;
  }

  /// Copies the staged values into the model's own tensors. No pass may be running.
  void copy_to_model(ModelGuard& guard, Ledger::Stamp stamp) const {
    // All are borrowed first, so that nothing but a failing device can stop the switch halfway.
    std::vector<TensorSet> places;
    places.reserve(live.size());
    for (const Layer& layer : live) places.push_back(borrow(layer.tensors));
    for (size_t index = 0; index < live.size(); ++index) {
      guard.ledger()->tear(live[index].name);
      copies[index].copy_to(places[index]);
      guard.ledger()->fill(live[index].name, stamp);
    }
  }

  std::vector<Layer> live;
  std::vector<TensorSet> copies;
  uint64_t nbytes = 0;
};

}  // namespace

Reloader::Reloader(const ModelState& model, ReloadOptions options)
    : options_(options),
      guard_(guard_of(model)),
      number_(++reloaders_made),
      held_(std::make_shared<HeldTensors>()) {
  for (const auto& [name, tensor] : model.all()) {
    if (tensor.is_meta()) {
      throw InvalidArgumentError(
          "tensor ", quote(name),
          " is on the meta device, so it cannot be reloaded in place (pull into the model first)");
    }
    if (!tensor.is_cpu()) guard_->watch(to_device(tensor.device()));
  }
}

void Reloader::enter() { guard_->enter(ModelGuard::kModel); }

void Reloader::leave() {
  if (!guard_->leave_latest()) throw InvalidArgumentError("this thread does not hold the weights");
}

void Reloader::reload(const Weights& weights, const ModelState& model, const LoadOptions& how,
                      const std::function<void()>& when_quiet,
                      const std::function<void()>& when_loaded) {
  ModelGuard::ChangeScope change(*guard_);
  const std::shared_ptr<void> ending(nullptr, [this](void* /*nothing*/) { note_held(0); });
  for (const auto& [name, tensor] : model.all()) {
    if (tensor.is_meta() || (!tensor.is_cpu() && !guard_->watches(to_device(tensor.device())))) {
      throw InvalidArgumentError("tensor ", quote(name), " has moved to ", tensor.device().str(),
                                 " (make the reloader after moving the model)");
    }
  }
  const Ledger::Stamp stamp{weights.info().version, weights.id(), number_};
  std::vector<Layer> layers = find_layers(model, weights, how);
  guard_->ledger()->note_skipped(how.skip);
  layers = layers_to_load(*guard_, std::move(layers), stamp);
  StagedLayers staged;
  if (options_.staged) staged.redirect(layers);

  if (options_.staged && weights.has_changes() && !held_->tensors.empty() &&
      !staged.copy_from_model()) {
    held_->tensors.clear();
  }
  // This loader plans every tensor, so that a mismatch is found before any changes.
  std::optional<LayerLoader> loader(std::in_place, weights, layers, how);
  // With `staged` or `fan_out`, the bytes have all arrived before any tensor changes.
  if (!options_.staged && !how.fan_out && !layers.empty()) weights.check_not_lost();
  SparseUpdate sparse(weights, layers, how, *held_);
  const auto plan_dense_reads = [&] {
    if (sparse.has_any()) loader.emplace(weights, sparse.dense_layers(), how);
    const std::scoped_lock lock(mutex_);
    progress_ = {sparse.received() + loader->expected(), sparse.received(), staged.nbytes,
                 staged.nbytes};
  };
  plan_dense_reads();
  const auto began = Clock::now();
  loader->prepare();
  const Duration preparing = Clock::now() - began;
  const LayerLoader::LoadCallbacks callbacks{
      .on_touch =
          [&](const Layer& layer) {
            if (!options_.staged) guard_->ledger()->tear(layer.name);
          },
      .on_loaded =
          [&](const Layer& layer, uint64_t received) {
            if (!options_.staged) guard_->ledger()->fill(layer.name, stamp);
            const std::scoped_lock lock(mutex_);
            progress_.bytes_loaded += received;
          },
      .on_extra = [&](uint64_t bytes) { note_held(staged.nbytes + bytes); }};
  const auto load = [&] {
    // A tensor that turns out not to be as it was left is read from the nodes, with no fan-out.
    if (!sparse.apply(callbacks)) plan_dense_reads();
    const auto started = Clock::now() - preparing;
    loader->run(callbacks);
    sparse.note_dense_load(loader->expected(), Clock::now() - started);
  };
  if (options_.staged) load();
  const Status busy(Code::kIncomplete,
                    text("the model is being reloaded with ", weights.describe()));
  change.shut(options_.wait || options_.staged ? Status() : busy);
  try {
    if (when_quiet) when_quiet();
    options_.staged ? staged.copy_to_model(*guard_, stamp) : load();
    guard_->ledger()->set_fault(
        "the model has its new weights, but not the rest of its new state (reload again)");
    if (when_loaded) when_loaded();
    guard_->ledger()->end_fault();
  } catch (const Error& error) {
    const Status verdict = guard_->ledger()->verdict();
    if (verdict.ok()) throw;
    Status(error.code(), text(error.what(), "; ", verdict.message())).check();
  }
}

void Reloader::note_held(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  progress_.bytes_held = bytes;
  progress_.peak_bytes_held = std::max(progress_.peak_bytes_held, bytes);
}

ReloadProgress Reloader::progress() const {
  const std::scoped_lock lock(mutex_);
  return progress_;
}

std::vector<LayerVersion> Reloader::versions() const { return guard_->ledger()->versions(); }
std::optional<uint64_t> Reloader::version() const { return guard_->ledger()->version(); }

}  // namespace towline
