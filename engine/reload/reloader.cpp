#include <algorithm>
#include <atomic>

#include <towline/engine/reload/gate.hpp>
#include <towline/engine/reload/intake.hpp>
#include <towline/engine/reload/ledger.hpp>
#include <towline/engine/reload/reloader.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// Writes in the ledger what an intake does: to the model, or with `staged` bytes, to a copy.
class Clerk final : public Intake::Observer {
 public:
  Clerk(Ledger& ledger, const Weights& weights, std::optional<uint64_t> staged)
      : ledger_(ledger), weights_(weights), staged_(staged) {}

  void on_touch(const Layer& layer) override {
    if (!staged_) ledger_.tear(layer.name);
  }

  void on_loaded(const Layer& layer, uint64_t received) override {
    ledger_.add_loaded(received);
    if (!staged_) ledger_.fill(layer.name, weights_);
  }

  void on_extra(uint64_t bytes) override { ledger_.set_held(staged_.value_or(0) + bytes); }

 private:
  Ledger& ledger_;
  const Weights& weights_;
  const std::optional<uint64_t> staged_;
};

}  // namespace

class Reloader::State {
 public:
  State(const ModelState& model, ReloadOptions options);

  const Ledger& ledger() const { return ledger_; }

  void enter() { gate_.enter(); }
  void leave();
  void between_passes(const std::function<void()>& body);
  void reload(const Weights& weights, const ModelState& model, const LoadOptions& how,
              const std::function<void()>& when_quiet, const std::function<void()>& when_loaded);

 private:
  /// Runs a change with the gate shut on a refusal, and opens it on what the ledger then says.
  using Exclusively = std::function<void(Status refusal, const std::function<void()>& change)>;

  // Each of these lasts until its result is dropped.
  std::shared_ptr<void> begin_reload();
  std::shared_ptr<void> shut_gate(Status refusal);

  void reload_in_place(const Weights& weights, std::vector<Layer> layers, const LoadOptions& how,
                       const Exclusively& exclusively);
  void reload_staged(const Weights& weights, const std::vector<Layer>& layers,
                     const LoadOptions& how, const Exclusively& exclusively);

  const ReloadOptions options_;
  Gate gate_;
  Ledger ledger_;
  std::atomic<bool> reloading_ = false;
  std::vector<Device*> devices_;
};

Reloader::State::State(const ModelState& model, ReloadOptions options) : options_(options) {
  for (const auto& [name, tensor] : model.all()) {
    if (tensor.is_meta()) {
      throw InvalidArgumentError(
          "tensor ", quote(name),
          " is on the meta device, so it cannot be reloaded in place (pull into the model first)");
    }
    Device* device = to_device(tensor.device());
    if (device != nullptr && std::ranges::count(devices_, device) == 0) devices_.push_back(device);
  }
}

void Reloader::State::leave() {
  Marks work;
  // A device that has failed has no work left, and says so at its next use.
  static_cast<void>(attempt([&] {
    for (Device* device : devices_) work.push_back(device->current_stream()->mark());
  }));
  gate_.leave(work);
}

std::shared_ptr<void> Reloader::State::begin_reload() {
  if (reloading_.exchange(true)) throw InvalidArgumentError("the model is being reloaded already");
  return {nullptr, [this](void* /*nothing*/) {
            ledger_.set_held(0);
            reloading_ = false;
          }};
}

std::shared_ptr<void> Reloader::State::shut_gate(Status refusal) {
  gate_.shut(std::move(refusal));
  return {nullptr, [this](void* /*nothing*/) { gate_.open(ledger_.verdict()); }};
}

void Reloader::State::between_passes(const std::function<void()>& body) {
  const std::shared_ptr<void> reloading = begin_reload();
  const std::shared_ptr<void> shut = shut_gate({});
  body();
}

void Reloader::State::reload(const Weights& weights, const ModelState& model,
                             const LoadOptions& how, const std::function<void()>& when_quiet,
                             const std::function<void()>& when_loaded) {
  const std::shared_ptr<void> reloading = begin_reload();
  for (const auto& [name, tensor] : model.all()) {
    if (tensor.is_meta() ||
        (!tensor.is_cpu() && std::ranges::count(devices_, to_device(tensor.device())) == 0)) {
      throw InvalidArgumentError("tensor ", quote(name), " has moved to ", tensor.device().str(),
                                 " (make the reloader after moving the model)");
    }
  }
  std::vector<Layer> layers = ledger_.outstanding(find_layers(model, weights, how), weights);
  const auto exclusively = [&](Status refusal, const std::function<void()>& change) {
    const std::shared_ptr<void> shut = shut_gate(std::move(refusal));
    try {
      if (when_quiet) when_quiet();
      change();
      ledger_.set_finishing(true);
      if (when_loaded) when_loaded();
      ledger_.set_finishing(false);
    } catch (const Error& error) {
      const Status verdict = ledger_.verdict();
      if (verdict.ok()) throw;
      Status(error.code(), text(error.what(), "; ", verdict.message())).check();
    }
  };
  options_.staged ? reload_staged(weights, layers, how, exclusively)
                  : reload_in_place(weights, std::move(layers), how, exclusively);
}

void Reloader::State::reload_in_place(const Weights& weights, std::vector<Layer> layers,
                                      const LoadOptions& how, const Exclusively& exclusively) {
  Intake intake(weights, std::move(layers), how);
  ledger_.begin(intake.expected());
  intake.prepare();
  Clerk clerk(ledger_, weights, std::nullopt);
  const Status busy(Code::kIncomplete,
                    text("the model is being reloaded with ", weights.describe()));
  exclusively(options_.wait ? Status() : busy, [&] { intake.run(clerk); });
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
  Intake intake(weights, std::move(stand_ins), how);
  ledger_.begin(intake.expected());
  intake.prepare();
  Clerk clerk(ledger_, weights, staged);
  intake.run(clerk);

  exclusively({}, [&] {
    // All are borrowed first, so that nothing but a failing device can stop the switch halfway.
    std::vector<TensorSet> places;
    places.reserve(layers.size());
    for (const Layer& layer : layers) places.push_back(borrow(layer.tensors));
    for (size_t index = 0; index < layers.size(); ++index) {
      ledger_.tear(layers[index].name);
      note_change(layers[index].tensors);
      copies[index].copy_to(places[index]);
      ledger_.fill(layers[index].name, weights);
    }
  });
}

Reloader::Reloader(const ModelState& model, ReloadOptions options)
    : state_(std::make_unique<State>(model, options)) {}

Reloader::~Reloader() = default;

void Reloader::enter() { state_->enter(); }
void Reloader::leave() { state_->leave(); }

void Reloader::reload(const Weights& weights, const ModelState& model, const LoadOptions& how,
                      const std::function<void()>& when_quiet,
                      const std::function<void()>& when_loaded) {
  state_->reload(weights, model, how, when_quiet, when_loaded);
}

void Reloader::between_passes(const std::function<void()>& body) { state_->between_passes(body); }

ReloadProgress Reloader::progress() const { return state_->ledger().progress(); }
std::vector<LayerVersion> Reloader::versions() const { return state_->ledger().versions(); }
std::optional<uint64_t> Reloader::version() const { return state_->ledger().version(); }

}  // namespace towline
