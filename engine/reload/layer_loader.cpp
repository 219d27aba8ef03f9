#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include <towline/engine/base/read_ahead.hpp>
#include <towline/engine/reload/layer_loader.hpp>
#include <towline/storage/layout/joined_shards.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/transport/io/scoped_transfers.hpp>

namespace towline {
namespace {

/// Returns the shape that `name` has at the source, once its recipe has cut and joined it. The
/// planner checks that shape later.
Dims shape_at(const Layout& source, const std::string& name, const at::Tensor& tensor,
              const Recipes& recipes) {
  const Recipes::Entry* found = recipes.find(name);
  if (found != nullptr && found->second.position) return tensor.sizes().vec();
  if (found == nullptr || found->second.parts.empty()) return source.find(name)->view.shape;
  return join_parts(source, found->second.parts, found->second.dim).shape;
}

/// Returns the tensors that `buffer` holds for the layer, under the model's names, and evaluates
/// those that have formulas.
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

/// Returns a value for each of the layer's tensors, from `made` or else from `arrived`. The value
/// is undefined if neither has one.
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

std::string type_text(c10::ScalarType dtype, c10::IntArrayRef shape) {
  return text(to_dtype(dtype).name(), format_dims(shape.vec()));
}

std::string type_text(const at::Tensor& tensor) {
  return type_text(tensor.scalar_type(), tensor.sizes());
}

void check_result(const std::string& name, const Formula& formula, const at::Tensor& tensor) {
  if (formula.dtype == tensor.scalar_type() && formula.result.sizes() == tensor.sizes()) return;
  throw MismatchError("tensor ", quote(name), " is ", type_text(tensor), " in the model, and its ",
                      "loader makes it ", type_text(formula.dtype, formula.result.sizes()));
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
      throw MismatchError("tensor ", quote(layer.names[index]), " is ", type_text(tensor),
                          " in the model and ", type_text(value), " after the transform");
    }
  }
}

/// Copies each defined value to its tensor in the layer, and blocks until the device has finished.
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

bool needs_cast(const Layout& source, const Layout& wanted, const Recipes& recipes) {
  return std::ranges::any_of(wanted.entries(), [&](const Layout::Entry& entry) {
    const Layout::Entry* stored = find_ingredient(source, entry.name, recipes);
    return stored != nullptr && stored->view.dtype != entry.view.dtype;
  });
}

}  // namespace

/// The reads in flight for one layer, and their buffer. The reads come last, so that they are
/// cancelled before the buffer is freed.
struct LayerLoader::LayerReads {
  TensorSet buffer;
  ScopedTransfers transfers;
};

LayerLoader::LayerLoader(const Weights& weights, std::vector<Layer> layers,
                         const LoadOptions& options)
    : weights_(weights), options_(options) {
  for (Layer& layer : layers) {
    largest_layer_ = std::max(largest_layer_, layer.nbytes);
    expected_ += plans_.emplace_back(make_plan(std::move(layer))).nbytes;
  }
}

LayerRoutes sort_by_route(const Layout& source, Layer& layer, const LoadOptions& options) {
  NamedTensors direct;
  std::vector<Layout::Entry> buffered;
  for (const auto& [name, tensor] : layer.tensors) {
    if (const auto found = layer.formulas.find(name); found != layer.formulas.end()) {
      if (!options.transform) check_result(name, *found->second, tensor);
      found->second->add_inputs(name, buffered, layer.recipes);
      continue;
    }
    const bool may_differ = options.cast || options.transform;
    const Layout::Entry* stored =
        may_differ ? find_ingredient(source, name, layer.recipes) : nullptr;
    const Recipes::Entry* recipe = layer.recipes.find(name);
    const bool is_stated = recipe != nullptr && !recipe->second.parts.empty();
    if (options.transform && stored != nullptr) {
      buffered.push_back({name, View::contiguous(stored->view.dtype,
                                                 shape_at(source, name, tensor, layer.recipes))});
    } else if (stored != nullptr && stored->view.dtype != to_dtype(tensor.scalar_type())) {
      buffered.push_back({name, View::contiguous(stored->view.dtype, tensor.sizes().vec())});
    } else if (!options.transform || is_stated) {
      direct.emplace_back(name, tensor);
    }
  }
  return {std::move(direct), pack_separately(std::move(buffered))};
}

LayerLoader::LayerPlan LayerLoader::make_plan(Layer layer) const {
  LayerRoutes routes = sort_by_route(weights_.layout(), layer, options_);
  LayerPlan plan{
      {}, std::move(routes.direct), std::make_shared<const Layout>(std::move(routes.buffered))};
  const auto direct = std::make_shared<const Layout>(describe(plan.direct));
  for (const auto& wanted : {direct, plan.buffered}) {
    if (wanted->entries().empty()) continue;
    const Status planned = attempt([&] { weights_.plan(wanted, layer.recipes); });
    if (planned.code() == Code::kMismatch &&
        needs_cast(weights_.layout(), *wanted, layer.recipes)) {
      throw MismatchError(planned.message(), " (set `cast`, or publish with that `dtype`)");
    }
    planned.check();
    for (const Layout::Extent& extent : wanted->extents()) plan.nbytes += extent.region.size;
  }
  plan.layer = std::move(layer);
  return plan;
}

void LayerLoader::prepare() {
  if (!options_.fan_out || plans_.empty()) return;
  std::vector<Layout::Entry> entries;
  Recipes recipes;
  for (const LayerPlan& plan : plans_) {
    const Layer& layer = plan.layer;
    for (const auto& [name, tensor] : plan.direct) {
      // A tensor that the source lacks is filled through another tensor that overlaps it.
      if (find_ingredient(weights_.layout(), name, layer.recipes) == nullptr) continue;
      entries.push_back(describe({{name, tensor}}).entries().front());
    }
    entries.insert(entries.end(), plan.buffered->entries().begin(), plan.buffered->entries().end());
    for (const auto& [name, recipe] : layer.recipes.entries()) recipes[name] = recipe;
  }
  local_copy_ = weights_.fan_out(pack_separately(std::move(entries)), recipes);
}

LayerLoader::LayerReads LayerLoader::start(const LayerPlan& plan,
                                           const LoadCallbacks& callbacks) const {
  LayerReads reads;
  const auto read = [&](TensorSet into) {
    reads.transfers.push_back(local_copy_ ? local_copy_->read(std::move(into), std::nullopt)
                                          : weights_.read(std::move(into), plan.layer.recipes, {}));
  };
  if (!plan.buffered->entries().empty()) {
    // Each layer gets a new buffer, since a transform may keep the tensors that it is given.
    const Location where = Location::scratch(to_device(plan.layer.tensors.front().second.device()));
    reads.buffer = TensorSet::allocate(plan.buffered, where);
    read(reads.buffer);
  }
  if (!plan.direct.empty()) {
    TensorSet into = borrow(plan.direct);
    callbacks.on_touch(plan.layer);
    read(std::move(into));
  }
  return reads;
}

void LayerLoader::finish(const LayerPlan& plan, const LayerReads& reads, uint64_t extra,
                         const LoadCallbacks& callbacks) const {
  const Layer& layer = plan.layer;
  for (const Transfer& transfer : reads.transfers) transfer.wait();
  if (options_.transform || !layer.formulas.empty() || !reads.buffer.layout().entries().empty()) {
    const NamedTensors arrived = unpack_buffer(layer, reads.buffer);
    const at::NoGradGuard no_gradients;
    const NamedTensors made =
        options_.transform ? options_.transform(layer.name, arrived) : NamedTensors();
    const std::vector<at::Tensor> values = match_values(layer, arrived, made);
    if (options_.transform) check_transformed(layer, values, options_.cast);
    for (const auto& [name, value] : made) {
      const auto shares = [&](const auto& named) { return named.second.is_alias_of(value); };
      if (std::ranges::none_of(arrived, shares)) extra += value.nbytes();
    }
    callbacks.on_extra(extra);
    callbacks.on_touch(layer);
    assign(layer, values);
  }
  callbacks.on_loaded(layer, plan.nbytes);
}

void LayerLoader::run(const LoadCallbacks& callbacks) const {
  ReadAhead<LayerReads> window(plans_.size());
  const auto buffer_bytes = [&](size_t index) { return plans_[index].buffered->nbytes(); };
  uint64_t extra = 0;
  // The next layer is read while one is finished, if that takes no more than two layers' memory.
  const auto has_room = [&](size_t next) {
    const uint64_t transformed = options_.transform ? plans_[next - 1].layer.nbytes : 0;
    return window.in_flight().size() == 1 &&
           extra + transformed + buffer_bytes(next) <= 2 * largest_layer_;
  };
  window.run(
      has_room,
      [&](size_t index) {
        callbacks.on_extra(extra += buffer_bytes(index));
        return start(plans_[index], callbacks);
      },
      [&](const LayerReads& reads, size_t index) {
        finish(plans_[index], reads, extra, callbacks);
        callbacks.on_extra(extra -= buffer_bytes(index));
      });
}

}  // namespace towline
