#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include <towline/engine/base/read_ahead.hpp>
#include <towline/engine/model/recorded_source.hpp>
#include <towline/storage/layout/joined_shards.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/placement.hpp>

namespace towline {
namespace {

std::vector<at::Tensor> tensors_of(const TensorSet& set) {
  std::vector<at::Tensor> tensors;
  for (auto& [name, tensor] : make_tensors(set.layout(), place(set))) tensors.push_back(tensor);
  return tensors;
}

/// Returns a tensor over `view`'s bytes in `memory`. The tensor does not keep `memory` alive.
at::Tensor tensor_at(const Memory& memory, const View& view) {
  Memory::Locator locator(memory);
  std::byte* data = locator.at(view.offset).data();
  const c10::Device device = to_torch(memory.spans()[locator.index()].owner->device());
  return at::from_blob(data, view.shape, view.strides,
                       at::TensorOptions(to_scalar_type(view.dtype)).device(device));
}

uint64_t input_bytes_of(const Formula& formula) {
  uint64_t bytes = 0;
  for (const Formula::Input& input : formula.inputs) {
    bytes += align_up(input.variable.nbytes(), kAlignment);
  }
  return bytes;
}

}  // namespace

RecordedSource::RecordedSource(std::shared_ptr<const Source> base, Recipes recipes,
                               Formulas formulas)
    : base_(std::move(base)),
      recipes_(std::move(recipes)),
      formulas_(std::move(formulas)),
      layout_(make_layout()) {}

Layout RecordedSource::make_layout() const {
  const Layout& source = base_->layout();
  const auto view_of = [&](const std::string& name, const Recipe& recipe) {
    JoinedShards joined;
    attempt([&] { joined = join_parts(source, recipe.parts, recipe.dim); })
        .within("cannot load ", quote(name), " from ", describe())
        .check();
    const View& first = joined.shards.front().view;
    return joined.shards.size() == 1 ? first
                                     : View::contiguous(joined.dtype, joined.shape, first.offset);
  };
  std::vector<Layout::Entry> entries;
  for (const auto& [name, recipe] : recipes_.entries()) {
    entries.push_back({name, view_of(name, recipe)});
  }
  for (const auto& [name, formula] : formulas_) {
    uint64_t offset = 0;
    for (const Formula::Input& input : formula->inputs) offset = view_of(name, input.recipe).offset;
    entries.push_back(
        {name, View::contiguous(to_dtype(formula->dtype), formula->result.sizes().vec(), offset)});
  }
  for (const Layout::Entry& entry : source.entries()) {
    if (recipes_.find(entry.name) == nullptr && !formulas_.contains(entry.name)) {
      entries.push_back(entry);
    }
  }
  return Layout(std::move(entries));
}

RecordedSource::ReadSchedule RecordedSource::make_schedule(const Layout& wanted) const {
  plan_copy(layout_, wanted);  // This throws for a missing tensor or a mismatch.
  ReadSchedule schedule;
  std::vector<Layout::Entry> direct;
  std::vector<Layout::Entry> computed;
  uint64_t largest = 0;
  for (const Layout::Extent& extent : wanted.extents()) {
    // A tied tensor is filled once, under the first of its names that this source has.
    std::vector<View> filled;
    for (const size_t index : extent.entries) {
      const auto& [name, view] = wanted.entries()[index];
      if (layout_.find(name) == nullptr || std::ranges::count(filled, view) != 0) continue;
      filled.push_back(view);
      const auto formula = formulas_.find(name);
      (formula == formulas_.end() ? direct : computed).push_back({name, view});
      if (formula != formulas_.end()) largest = std::max(largest, input_bytes_of(*formula->second));
      if (const Recipes::Entry* found = recipes_.find(name)) schedule.recipes[name] = found->second;
    }
  }
  schedule.direct = std::make_shared<const Layout>(std::move(direct));

  // Small tensors share a read, as far as they fit in the buffer that the largest one needs.
  for (auto next = computed.begin(); next != computed.end();) {
    FormulaBatch& batch = schedule.batches.emplace_back();
    std::vector<Layout::Entry> inputs;
    for (uint64_t bytes = 0; next != computed.end(); ++next) {
      const Formula& formula = *formulas_.at(next->name);
      bytes += input_bytes_of(formula);
      if (bytes > largest) break;
      formula.add_inputs(next->name, inputs, batch.recipes);
      batch.outputs.push_back(*next);
    }
    batch.inputs = std::make_shared<const Layout>(pack_separately(std::move(inputs)));
    schedule.input_bytes = std::max(schedule.input_bytes, batch.inputs->nbytes());
  }
  return schedule;
}

uint64_t RecordedSource::scratch_bytes(const Layout& wanted) const {
  const ReadSchedule schedule = make_schedule(wanted);
  return std::min(schedule.batches.size(), buffers_.size()) * schedule.input_bytes;
}

Transfer RecordedSource::read(TensorSet into, std::optional<Event> after) const {
  std::unique_lock lock(mutex_);
  std::shared_ptr<const ReadSchedule>& cached = schedules_[into.shared_layout()];
  const bool is_repeat = cached != nullptr;
  if (!is_repeat) {
    std::erase_if(schedules_, [](const auto& known) { return known.first.expired(); });
    cached = std::make_shared<const ReadSchedule>(make_schedule(into.layout()));
  }
  const std::shared_ptr<const ReadSchedule> schedule = cached;
  lock.unlock();
  if (schedule->batches.empty()) {
    return base_->read_parts({schedule->direct, into.memory()}, schedule->recipes,
                             std::move(after));
  }
  into.memory().note_write();
  return copier_.run(
      [this, schedule, is_repeat, memory = into.memory()] { fill(*schedule, memory, is_repeat); },
      into.memory(), after);
}

void RecordedSource::fill(const ReadSchedule& schedule, const Memory& into,
                          bool keeps_buffers) const {
  Device* device = into.sole_device();
  if (device != nullptr) use_side_stream(*device);
  // Only a layout that is read again keeps its buffers. A layout that is read once may hold an
  // embedding, whose buffer would be too large to keep.
  std::array<Memory, 2> temporary;
  std::array<Memory, 2>& buffers = keeps_buffers ? buffers_ : temporary;
  const std::vector<FormulaBatch>& batches = schedule.batches;
  const auto inputs_of = [&](size_t batch) {
    Memory& buffer = buffers[batch % buffers.size()];
    if (buffer.size() < batches[batch].inputs->nbytes() || buffer.sole_device() != device) {
      buffer = {};
      buffer = Memory(Allocation::create(schedule.input_bytes, Location::scratch(device)));
    }
    return TensorSet(batches[batch].inputs, buffer);
  };
  // Read 0 is the direct one, and read n brings the inputs of batch n - 1. The direct read must end
  // first, since it treats the computed tensors as padding that it may overwrite.
  const auto start = [&](size_t number) {
    if (number == 0) return base_->read_parts({schedule.direct, into}, schedule.recipes, {});
    return base_->read_parts(inputs_of(number - 1), batches[number - 1].recipes, {});
  };
  const auto finish = [&](const Transfer& transfer, size_t number) {
    transfer.wait();
    if (number > 0) compute(batches[number - 1], inputs_of(number - 1), into);
  };
  ReadAhead<Transfer>(1 + batches.size()).run(buffers.size(), start, finish);
}

void RecordedSource::compute(const FormulaBatch& batch, const TensorSet& inputs,
                             const Memory& into) const {
  const c10::InferenceMode no_gradients;
  const std::vector<at::Tensor> values = tensors_of(inputs);
  const Status computed = attempt([&] {
    std::span<const at::Tensor> unused = values;
    for (const auto& [name, view] : batch.outputs) {
      const Formula& formula = *formulas_.at(name);
      const at::Tensor output = tensor_at(into, view);
      output.copy_(formula.evaluate(unused, to_torch(into.sole_device())));
      unused = unused.subspan(formula.inputs.size());
    }
  });
  // The wait follows a failure too, since nothing may touch the memory after the transfer ends.
  for (Device* device : into.devices()) device->current_stream()->mark()->wait();
  computed.check();
}

at::Tensor evaluate(const Source& source, const Formula& formula) {
  std::vector<Layout::Entry> entries;
  Recipes recipes;
  formula.add_inputs("a value", entries, recipes);
  const TensorSet inputs = TensorSet::allocate(pack_separately(std::move(entries)));
  source.read_parts(inputs, recipes, std::nullopt).finish();
  return formula.evaluate(tensors_of(inputs), c10::kCPU)
      .to(formula.dtype, /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace towline
