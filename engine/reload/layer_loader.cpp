#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <deque>

#include <towline/engine/reload/layer_loader.hpp>
#include <towline/storage/layout/joined_shards.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// The shape that `name` has at the source, as its recipe cuts and joins it. The planner checks it.
Dims shape_at(const Layout& source, const std::string& name, const at::Tensor& tensor,
              const Recipes& recipes) {
  const Recipes::Entry* found = recipes.find(name);
  if (found == nullptr) return source.find(name)->view.shape;
  const Recipe& recipe = found->second;
  if (recipe.position) return tensor.sizes().vec();
  if (recipe.parts.empty()) return source.find(name)->view.shape;
  return join_parts(source, recipe.parts, recipe.dim).shape;
}

/// What `buffer` holds for the layer's tensors, under the model's names, with formulas worked out.
NamedTensors unpack_buffer(const Layer& layer, const TensorSet& buffer) {
  const NamedTensors received = make_tensors(buffer.layout(), place(buffer));
  auto next = received.begin();
  NamedTensors arrived;
  for (size_t index = 0; index < layer.tensors.size(); ++index) {
    const std::string& asked = layer.tensors[index].first;
    if (const auto found = layer.formulas.find(asked); found != layer.formulas.end()) {
      std::vector<at::Tensor> inputs;
      while (inputs.size() < found->second->inputs.size()) inputs.push_back((next++)->second);
      const c10::Device device = layer.tensors.front().second.device();
      arrived.emplace_back(layer.names[index], found->second->evaluate(inputs, device));
    } else if (next != received.end() && next->first == asked) {
      arrived.emplace_back(layer.names[index], (next++)->second);
    }
  }
  return arrived;
}

/// A value for each of the layer's tensors that has one in `arrived` or `made`.
std::vector<at::Tensor> match_values(const Layer& layer, const NamedTensors& arrived,
                                     const NamedTensors& made) {
  std::unordered_map<std::string_view, size_t> numbers;
  for (size_t index = 0; index < layer.names.size(); ++index)
    numbers.emplace(layer.names[index], index);
  std::vector<at::Tensor> values(layer.tensors.size());
  for (const NamedTensors* tensors : {&arrived, &made}) {
    for (const auto& [name, value] : *tensors) {
      const auto found = numbers.find(name);
      if (found == numbers.end()) {
        throw NotFoundError("the transform gave ", quote(name),
                            ", which is not among the tensors to load in ", quote(layer.name));
      }
      values[found->second] = value;
    }
  }
  return values;
}

std::string spell(c10::ScalarType dtype, c10::IntArrayRef shape) {
  return text(to_dtype(dtype).name(), format_dims(shape.vec()));
}

std::string spell(const at::Tensor& tensor) { return spell(tensor.scalar_type(), tensor.sizes()); }

void check_result(const std::string& name, const Formula& formula, const at::Tensor& tensor) {
  if (formula.dtype == tensor.scalar_type() && formula.result.sizes() == tensor.sizes()) return;
  throw MismatchError("tensor ", quote(name), " is ", spell(tensor), " in the model, and its ",
                      "loader makes it ", spell(formula.dtype, formula.result.sizes()));
}

void check_transformed(const Layer& layer, const std::vector<at::Tensor>& values, bool cast) {
  for (size_t index = 0; index < values.size(); ++index) {
    const at::Tensor& tensor = layer.tensors[index].second;
    const at::Tensor& value = values[index];
    if (!value.defined()) {
      throw NotFoundError("layer ", quote(layer.name),
                          " is incomplete: neither the source nor the transform gave ",
                          quote(layer.names[index]), " (if it is derived, skip it)");
    }
    if (value.sizes() != tensor.sizes() || (value.dtype() != tensor.dtype() && !cast)) {
      throw MismatchError("tensor ", quote(layer.names[index]), " is ", spell(tensor),
                          " in the model and ", spell(value), " after the transform");
    }
  }
}

/// Returns once the device has done it.
void assign(const Layer& layer, const std::vector<at::Tensor>& values) {
  NamedTensors from;
  NamedTensors to;
  for (size_t index = 0; index < values.size(); ++index) {
    const auto& [name, tensor] = layer.tensors[index];
    if (!values[index].defined()) continue;
    if (values[index].dtype() == tensor.dtype()) {
      from.emplace_back(name, values[index]);
      to.emplace_back(name, tensor);
      continue;
    }
    const c10::InferenceMode any_tensor;
    tensor.copy_(values[index]);
    if (Device* device = to_device(tensor.device())) device->current_stream()->mark()->wait();
  }
  if (to.empty()) return;
  borrow(resolved(std::move(from))).copy_to(borrow(to));
}

}  // namespace

/// A layer on its way. Dropping it stops that.
struct LayerLoader::Arrival {
  explicit Arrival(const Delivery& what) : delivery(what) {}
  Arrival(const Arrival&) = delete;
  Arrival& operator=(const Arrival&) = delete;
  ~Arrival() { Transfer::all(std::move(reads)).cancel(); }

  const Delivery& delivery;
  TensorSet buffer;
  std::vector<Transfer> reads;
};

LayerLoader::LayerLoader(const Weights& weights, std::vector<Layer> layers,
                         const LoadOptions& options)
    : weights_(weights), options_(options) {
  for (Layer& layer : layers) deliveries_.push_back(plan(std::move(layer)));
}

LayerLoader::Delivery LayerLoader::plan(Layer layer) const {
  Delivery delivery;
  std::vector<Layout::Entry> buffered;
  for (const auto& [name, tensor] : layer.tensors) {
    if (const auto found = layer.formulas.find(name); found != layer.formulas.end()) {
      if (!options_.transform) check_result(name, *found->second, tensor);
      found->second->add_inputs(name, buffered, layer.recipes);
      continue;
    }
    const bool may_differ = options_.cast || options_.transform;
    const Layout::Entry* origin =
        may_differ ? find_ingredient(weights_.layout(), name, layer.recipes) : nullptr;
    const Recipes::Entry* recipe = layer.recipes.find(name);
    const bool is_stated = recipe != nullptr && !recipe->second.parts.empty();
    if (options_.transform && origin != nullptr) {
      buffered.push_back(
          {name, View::contiguous(origin->view.dtype,
                                  shape_at(weights_.layout(), name, tensor, layer.recipes))});
    } else if (origin != nullptr && origin->view.dtype != to_dtype(tensor.scalar_type())) {
      buffered.push_back({name, View::contiguous(origin->view.dtype, tensor.sizes().vec())});
    } else if (!options_.transform || is_stated) {
      delivery.direct.emplace_back(name, tensor);
    }
  }
  delivery.buffered = std::make_shared<const Layout>(pack_separately(std::move(buffered)));
  const auto direct = std::make_shared<const Layout>(describe(delivery.direct));
  for (const auto& wanted : {direct, delivery.buffered}) {
    if (wanted->entries().empty()) continue;
    weights_.plan(wanted, layer.recipes);
    for (const Layout::Extent& extent : wanted->extents()) delivery.nbytes += extent.region.size;
  }
  delivery.layer = std::move(layer);
  return delivery;
}

uint64_t LayerLoader::expected() const {
  uint64_t total = 0;
  for (const Delivery& delivery : deliveries_) total += delivery.nbytes;
  return total;
}

uint64_t LayerLoader::extra_for(const Delivery& delivery) const {
  return delivery.buffered->nbytes() + (options_.transform ? delivery.layer.nbytes : 0);
}

void LayerLoader::prepare() {
  if (!options_.fan_out) return;
  std::vector<Layout::Entry> entries;
  Recipes recipes;
  for (const Delivery& delivery : deliveries_) {
    const Layer& layer = delivery.layer;
    for (const auto& [name, tensor] : delivery.direct) {
      // One that the source lacks is filled through another that overlaps it.
      if (find_ingredient(weights_.layout(), name, layer.recipes) == nullptr) continue;
      entries.push_back(describe({{name, tensor}}).entries().front());
    }
    entries.insert(entries.end(), delivery.buffered->entries().begin(),
                   delivery.buffered->entries().end());
    for (const auto& [name, recipe] : layer.recipes.entries()) recipes[name] = recipe;
  }
  mirror_ = weights_.fan_out(pack_separately(std::move(entries)), recipes);
}

Transfer LayerLoader::read(const Delivery& delivery, TensorSet into) const {
  return mirror_ ? mirror_->read(std::move(into), std::nullopt)
                 : weights_.read(std::move(into), delivery.layer.recipes, {});
}

void LayerLoader::start(Arrival& arrival, Observer& observer) const {
  const Delivery& delivery = arrival.delivery;
  if (!delivery.buffered->entries().empty()) {
    // New for each layer, since a transform may keep what it is given.
    const Location where =
        Location::scratch(to_device(delivery.layer.tensors.front().second.device()));
    arrival.buffer = TensorSet::allocate(delivery.buffered, where);
    arrival.reads.push_back(read(delivery, arrival.buffer));
  }
  if (delivery.direct.empty()) return;
  TensorSet into = borrow(delivery.direct);
  observer.on_touch(delivery.layer);
  arrival.reads.push_back(read(delivery, std::move(into)));
}

void LayerLoader::land(const Arrival& arrival, uint64_t extra, Observer& observer) const {
  const Layer& layer = arrival.delivery.layer;
  for (const Transfer& transfer : arrival.reads) transfer.wait();
  if (options_.transform || !layer.formulas.empty() || !arrival.buffer.layout().entries().empty()) {
    const NamedTensors arrived = unpack_buffer(layer, arrival.buffer);
    const at::NoGradGuard no_gradients;
    const NamedTensors made =
        options_.transform ? options_.transform(layer.name, arrived) : NamedTensors();
    const std::vector<at::Tensor> values = match_values(layer, arrived, made);
    if (options_.transform) check_transformed(layer, values, options_.cast);
    for (const auto& [name, value] : made) {
      const auto shares = [&](const auto& named) { return named.second.is_alias_of(value); };
      if (std::ranges::none_of(arrived, shares)) extra += value.nbytes();
    }
    observer.on_extra(extra);
    observer.on_touch(layer);
    assign(layer, values);
  }
  observer.on_loaded(layer, arrival.delivery.nbytes);
}

void LayerLoader::run(Observer& observer) {
  uint64_t largest = 0;
  for (const Delivery& delivery : deliveries_) largest = std::max(largest, delivery.layer.nbytes);
  // The next layer travels while one lands, if that takes no more than two layers' memory.
  std::deque<Arrival> arrivals;
  const auto has_room_for = [&](const Delivery& next) {
    return arrivals.empty() ||
           (arrivals.size() == 1 &&
            extra_for(arrivals[0].delivery) + next.buffered->nbytes() <= 2 * largest);
  };
  uint64_t extra = 0;
  for (auto next = deliveries_.begin(); next != deliveries_.end() || !arrivals.empty();) {
    for (; next != deliveries_.end() && has_room_for(*next); ++next) {
      observer.on_extra(extra += next->buffered->nbytes());
      start(arrivals.emplace_back(*next), observer);
    }
    land(arrivals.front(), extra, observer);
    extra -= arrivals.front().delivery.buffered->nbytes();
    arrivals.pop_front();
    observer.on_extra(extra);
  }
}

}  // namespace towline
