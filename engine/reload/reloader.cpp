#include <algorithm>
#include <atomic>

#include <towline/engine/model/guard_of.hpp>
#include <towline/engine/reload/layer_loader.hpp>
#include <towline/engine/reload/reloader.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>

namespace towline {
namespace {

/// How far a reload is. One thread writes, and any may read.
class ProgressMeter {
 public:
  void begin(uint64_t expected) {
    const std::scoped_lock lock(mutex_);
    now_ = {.bytes_expected = expected};
  }

  void add_loaded(uint64_t bytes) {
    const std::scoped_lock lock(mutex_);
    now_.bytes_loaded += bytes;
  }

  void set_held(uint64_t bytes) {
    const std::scoped_lock lock(mutex_);
    now_.bytes_held = bytes;
    now_.peak_bytes_held = std::max(now_.peak_bytes_held, bytes);
  }

  ReloadProgress get() const {
    const std::scoped_lock lock(mutex_);
    return now_;
  }

 private:
  mutable std::mutex mutex_;
  ReloadProgress now_;
};

/// Records what an intake does: to the model, or with `staged` bytes, to a copy.
class ReloadObserver final : public LayerLoader::Observer {
 public:
  ReloadObserver(ModelGuard& guard, ProgressMeter& progress, Ledger::Stamp stamp,
                 std::optional<uint64_t> staged)
      : guard_(guard), progress_(progress), stamp_(stamp), staged_(staged) {}

  void on_touch(const Layer& layer) override {
    if (!staged_) guard_.ledger()->tear(layer.name);
  }

  void on_loaded(const Layer& layer, uint64_t received) override {
    progress_.add_loaded(received);
    if (!staged_) guard_.ledger()->fill(layer.name, stamp_);
  }

  void on_extra(uint64_t bytes) override { progress_.set_held(staged_.value_or(0) + bytes); }

 private:
  ModelGuard& guard_;
  ProgressMeter& progress_;
  const Ledger::Stamp stamp_;
  const std::optional<uint64_t> staged_;
};

}  // namespace

class Reloader::State {
 public:
  State(const ModelState& model, ReloadOptions options);

  ModelGuard& guard() const { return *guard_; }
  ReloadProgress progress() const { return progress_.get(); }

  void reload(const Weights& weights, const ModelState& model, const LoadOptions& how,
              const std::function<void()>& when_quiet, const std::function<void()>& when_loaded);

 private:
  /// Runs a change once no pass is running. New passes meanwhile get the refusal, or wait.
  using Exclusively = std::function<void(Status refusal, const std::function<void()>& change)>;

  Ledger::Stamp stamp_of(const Weights& weights) const {
    return {weights.info().version, weights.id(), number_};
  }
  std::vector<Layer> outstanding(std::vector<Layer> layers, const Weights& weights) const;
  void reload_in_place(const Weights& weights, std::vector<Layer> layers, const LoadOptions& how,
                       const Exclusively& exclusively);
  void reload_staged(const Weights& weights, const std::vector<Layer>& layers,
                     const LoadOptions& how, const Exclusively& exclusively);

  static inline std::atomic<uint64_t> made = 0;

  const uint64_t number_ = ++made;
  const ReloadOptions options_;
  const std::shared_ptr<ModelGuard> guard_;
  ProgressMeter progress_;
};

Reloader::State::State(const ModelState& model, ReloadOptions options)
    : options_(options), guard_(guard_of(model)) {
  for (const auto& [name, tensor] : model.all()) {
    if (tensor.is_meta()) {
      throw InvalidArgumentError(
          "tensor ", quote(name),
          " is on the meta device, so it cannot be reloaded in place (pull into the model first)");
    }
    if (!tensor.is_cpu()) guard_->watch(to_device(tensor.device()));
  }
}

std::vector<Layer> Reloader::State::outstanding(std::vector<Layer> layers,
                                                const Weights& weights) const {
  std::vector<std::string> names;
  names.reserve(layers.size());
  for (const Layer& layer : layers) names.push_back(layer.name);
  const std::vector<bool> is_wanted = guard_->ledger()->begin(names, stamp_of(weights));
  std::vector<Layer> wanted;
  for (size_t index = 0; index < layers.size(); ++index) {
    if (is_wanted[index]) wanted.push_back(std::move(layers[index]));
  }
  return wanted;
}

void Reloader::State::reload(const Weights& weights, const ModelState& model,
                             const LoadOptions& how, const std::function<void()>& when_quiet,
                             const std::function<void()>& when_loaded) {
  ModelGuard::Change turn(*guard_);
  const std::shared_ptr<void> ending(nullptr, [this](void* /*nothing*/) { progress_.set_held(0); });
  for (const auto& [name, tensor] : model.all()) {
    if (tensor.is_meta() || (!tensor.is_cpu() && !guard_->watches(to_device(tensor.device())))) {
      throw InvalidArgumentError("tensor ", quote(name), " has moved to ", tensor.device().str(),
                                 " (make the reloader after moving the model)");
    }
  }
  std::vector<Layer> layers = find_layers(model, weights, how);
  guard_->ledger()->note_skipped(how.skip);
  layers = outstanding(std::move(layers), weights);
  const auto exclusively = [&](Status refusal, const std::function<void()>& change) {
    turn.shut(std::move(refusal));
    try {
      if (when_quiet) when_quiet();
      change();
      guard_->ledger()->set_fault(
          "the model has its new weights, but not the rest of its new state (reload again)");
      if (when_loaded) when_loaded();
      guard_->ledger()->end_fault();
    } catch (const Error& error) {
      const Status verdict = guard_->ledger()->verdict();
      if (verdict.ok()) throw;
      Status(error.code(), text(error.what(), "; ", verdict.message())).check();
    }
  };
  options_.staged ? reload_staged(weights, layers, how, exclusively)
                  : reload_in_place(weights, std::move(layers), how, exclusively);
}

void Reloader::State::reload_in_place(const Weights& weights, std::vector<Layer> layers,
                                      const LoadOptions& how, const Exclusively& exclusively) {
  LayerLoader intake(weights, std::move(layers), how);
  progress_.begin(intake.expected());
  intake.prepare();
  ReloadObserver observer(*guard_, progress_, stamp_of(weights), std::nullopt);
  const Status busy(Code::kIncomplete,
                    text("the model is being reloaded with ", weights.describe()));
  exclusively(options_.wait ? Status() : busy, [&] { intake.run(observer); });
}

void Reloader::State::reload_staged(const Weights& weights, const std::vector<Layer>& layers,
                                    const LoadOptions& how, const Exclusively& exclusively) {
  std::vector<Layer> stand_ins = layers;
  std::vector<TensorSet> copies;
  uint64_t staged = 0;
  for (Layer& layer : stand_ins) {
    const Location where = Location::scratch(to_device(layer.tensors.front().second.device()));
    const TensorSet& copy =
        copies.emplace_back(TensorSet::allocate(pack_layout(describe(layer.tensors)), where));
    layer.tensors = make_tensors(copy.layout(), place(copy));
    staged += copy.memory().size();
  }
  LayerLoader intake(weights, std::move(stand_ins), how);
  progress_.begin(intake.expected());
  intake.prepare();
  ReloadObserver observer(*guard_, progress_, stamp_of(weights), staged);
  intake.run(observer);

  exclusively({}, [&] {
    // All are borrowed first, so that nothing but a failing device can stop the switch halfway.
    std::vector<TensorSet> places;
    places.reserve(layers.size());
    for (const Layer& layer : layers) places.push_back(borrow(layer.tensors));
    for (size_t index = 0; index < layers.size(); ++index) {
      guard_->ledger()->tear(layers[index].name);
      copies[index].copy_to(places[index]);
      guard_->ledger()->fill(layers[index].name, stamp_of(weights));
    }
  });
}

Reloader::Reloader(const ModelState& model, ReloadOptions options)
    : state_(std::make_unique<State>(model, options)) {}

Reloader::~Reloader() = default;

void Reloader::enter() { state_->guard().enter(ModelGuard::kModel); }

void Reloader::leave() {
  if (!state_->guard().leave_latest()) {
    throw InvalidArgumentError("this thread does not hold the weights");
  }
}

void Reloader::reload(const Weights& weights, const ModelState& model, const LoadOptions& how,
                      const std::function<void()>& when_quiet,
                      const std::function<void()>& when_loaded) {
  state_->reload(weights, model, how, when_quiet, when_loaded);
}

ReloadProgress Reloader::progress() const { return state_->progress(); }
std::vector<LayerVersion> Reloader::versions() const {
  return state_->guard().ledger()->versions();
}
std::optional<uint64_t> Reloader::version() const { return state_->guard().ledger()->version(); }

}  // namespace towline
