#include <algorithm>

#include <towline/engine/model/source_checks.hpp>
#include <towline/engine/offload/placement/placed_weights.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// A GPU's driver rounds each allocation up to a multiple of this size.
constexpr uint64_t kDevicePage = 2 * kMiB;

Partition check_and_partition(const ModelState& model, const OffloadOptions& options) {
  const auto refuse_both = [](bool first, bool second, std::string_view names) {
    if (first && second) throw InvalidArgumentError(names, " cannot be used together");
  };
  const bool has_source = options.source != nullptr;
  refuse_both(has_source, options.publish.has_value(), "a source and `publish`");
  refuse_both(has_source, options.init.has_value(), "a source and `init`");
  refuse_both(has_source, options.transform != nullptr, "a source and `transform`");
  refuse_both(options.group.has_value(), options.publish.has_value(), "`group` and `publish`");
  if (options.all_gather && !options.group)
    throw InvalidArgumentError("`all_gather` needs a group");
  if (options.blocks.empty()) {
    throw InvalidArgumentError(
        "the model has no repeated blocks (name at least one with `blocks`)");
  }
  return {model, options.blocks, options.source ? &options.source->layout() : nullptr,
          options.adjacent, options.resident};
}

/// Returns the device that holds the parameters' values, or `otherwise` if all are on `meta`.
Device* device_with_values(const ModelState& model, Device* otherwise) {
  for (const auto& [name, tensor] : model.parameters) {
    if (!tensor.is_meta()) return to_device(tensor.device());
  }
  return otherwise;
}

/// Returns the parts' packed layouts, laid end to end.
Layout join_layouts(std::span<const ModelPart> parts) {
  std::vector<Layout::Entry> entries;
  uint64_t start = 0;
  for (const ModelPart& part : parts) {
    for (const Layout::Entry& entry : part.packed->entries()) {
      entries.emplace_back(entry).view.offset += start;
    }
    start = align_up(start + part.packed->nbytes(), kAlignment);
  }
  return Layout(std::move(entries));
}

/// Describes the choices on which all ranks must agree.
std::string describe_sharding(const MemoryPlan& plan, const OffloadOptions& options) {
  std::string blocks;
  for (const bool streamed : plan.streamed) blocks += streamed ? 's' : 'r';
  std::string call = text("offload with the blocks ", blocks, " (streamed or resident)");
  if (!options.all_gather) return call;
  return text(call, ", gathered into ", plan.slots, " slots, with a host budget of ",
              options.host_budget.value_or(0));
}

}  // namespace

PlacedWeights::PlacedWeights(const ModelState& model, const OffloadOptions& options)
    : parts_(check_and_partition(model, options)),
      model_(model),
      original_layout_(model.matched ? Layout() : describe(model.all())),
      strict_(options.strict),
      device_(options.device ? to_device(*options.device) : device_of(model.parameters)),
      original_device_(device_with_values(model, options.init ? nullptr : device_)),
      host_(device_ != nullptr ? Location::pinned(*device_) : Location()),
      residencies_(options.blocks.size()),
      source_(options.group ? nullptr : options.source),
      has_source_(options.source || options.publish || options.group) {
  for (const auto& [name, tensor] : model.parameters) {
    // A gradient on another device is refused now, because moving it could fail when the model was
    // half changed.
    if (tensor.is_leaf() && tensor.grad().defined() && tensor.device() != to_torch(device_)) {
      throw InvalidArgumentError("the parameter ", quote(name), " has a gradient on ",
                                 tensor.grad().device().str(), " (clear the gradients first)");
    }
  }
  if (options.source) {
    for (const ModelPart& part : parts_.saved()) check_can_fill(*options.source, *part.packed);
    check_model_of(*options.source);
  }
  InitialValues initial(model, parts_, options, has_source_ ? Location() : host_);
  plan_layouts(options);
  if (options.publish) publish(*options.publish, initial);
  fill(options, initial);
  add_cache();
}

void PlacedWeights::plan_layouts(const OffloadOptions& options) {
  const uint64_t unit = device_ != nullptr ? kDevicePage : kAlignment;
  const auto size_of = [](const ModelPart& part) {
    return align_up(part.packed->nbytes(), kAlignment);
  };
  // NCCL receives the shards into memory of its own, which takes one more slot.
  MemoryNeeds needs{.blocks = {},
                    .scratch_slots = options.all_gather && device_ != nullptr ? 1U : 0U};
  for (const ModelPart& part : parts_.rest()) needs.fixed += size_of(part);
  uint64_t scratch = 0;
  for (const ModelPart& block : parts_.blocks()) {
    needs.blocks.push_back(align_up(size_of(block), unit));
    if (source_) scratch = std::max(scratch, source_->scratch_bytes(*block.packed));
  }
  needs.fixed = align_up(needs.fixed + scratch, unit);
  plan_ = plan_memory(needs, options.budget, options.prefetch);

  uint64_t held_on_host = 0;
  for (const ModelPart& block : parts_.blocks()) {
    streamed_.push_back(plan_.streamed[streamed_.size()] ? block.packed : nullptr);
    if (streamed_.back() && !has_source_) held_on_host += block.packed->nbytes();
  }
  for (const ModelPart& part : parts_.all()) {
    const bool resident = !is_streamed(packed_.size());
    packed_.push_back(resident && must_pack(part, options));
    if (resident) resident_bytes_ += size_of(part);
  }
  if (options.group) held_on_host = ShardedStore::most_host_bytes(streamed_, options.group->size());
  if (!options.host_budget) return;
  check_budget("host budget", *options.host_budget, held_on_host);
  if (has_source_) cache_bytes_ = *options.host_budget - held_on_host;
}

/// Returns true if a resident part must be copied to a new arena. Otherwise the part stays in the
/// memory that it has.
bool PlacedWeights::must_pack(const ModelPart& part, const OffloadOptions& options) const {
  const bool is_saved = &part != &parts_.all().back();
  if (is_saved && (options.source || options.publish || options.transform)) return true;
  const auto must_move = [&](const auto& named) {
    // An arena's tensor, or a view of a flat buffer, would keep the blocks' old memory alive.
    const c10::Storage& storage = named.second.storage();
    return !storage.resizable() || storage.nbytes() > part.original->nbytes() ||
           (options.device && named.second.device() != to_torch(device_));
  };
  const auto is_nearby = [&](const auto& named) {
    return options.device || named.second.device() == to_torch(device_);
  };
  return options.init || !part.adjacent.empty() ||
         (std::ranges::any_of(part.tensors, must_move) &&
          std::ranges::all_of(part.tensors, is_nearby));
}

void PlacedWeights::publish(const OffloadOptions::Publication& publication,
                            InitialValues& initial) {
  const auto& [pool, name] = publication;
  const VersionInfo made =
      pool.publish(name, join_layouts(parts_.saved()), [&](const Pool::Write& write) {
        for (size_t part = 0; part < parts_.saved().size(); ++part) write(initial.take(part));
      });
  source_ = pool.open(name, made.version);
}

void PlacedWeights::fill(const OffloadOptions& options, InitialValues& initial) {
  std::vector<std::shared_ptr<const Layout>> layouts;
  for (const ModelPart& part : parts_.all()) {
    layouts.push_back(packed_[layouts.size()] ? part.packed : TensorSet().shared_layout());
  }
  resident_memory_ = TensorSet::allocate_together(layouts, Location::on(device_));
  if (options.group) {
    options.group->agree(describe_sharding(plan_, options));
    shards_ = std::make_shared<ShardedStore>(streamed_, options.blocks, *options.group, device_);
  }

  std::vector<Memory> host_copies(streamed_.size());
  for (size_t part = 0; part < resident_memory_.size(); ++part) {
    if (packed_[part] && source_ && part < parts_.saved().size()) {
      source_->read(resident_memory_[part], std::nullopt).finish();
    } else if (packed_[part]) {
      initial.fill(part, resident_memory_[part]);
    } else if (is_streamed(part) && shards_) {
      shards_->keep(part, initial.take(part));
    } else if (is_streamed(part) && !source_) {
      host_copies[part] = initial.take(part).memory();
    }
  }

  if (shards_) {
    shards_->open();
    store_ = shards_;
  } else if (source_) {
    store_ = std::make_shared<SourceStore>(streamed_, source_);
  } else {
    store_ = host_store_ = std::make_shared<HostStore>(streamed_, std::move(host_copies));
  }
}

void PlacedWeights::add_cache() {
  if (cache_bytes_ > 0) store_ = HostStore::cache(store_, cache_bytes_, host_);
}

void PlacedWeights::commit(const OffloadOptions& options) {
  if (options.all_gather) {
    shards_->gather_from_now_on([&] {
      if (device_ != nullptr) use_side_stream(*device_);
    });
  }
  for (size_t index = 0; index < resident_memory_.size(); ++index) {
    const ModelPart& part = parts_.all()[index];
    if (packed_[index])
      rebind(part.tensors, *part.packed, place(resident_memory_[index], part.adjacent));
    if (!is_streamed(index)) continue;
    residencies_[index] = std::make_unique<Residency>(
        part.tensors, *part.packed, part.adjacent, device_,
        text("the block ", quote(part.path), " is offloaded: its parameters have values only ",
             "while it runs (keep those that are needed `resident`, take the model's ",
             "state_dict(), or detach the streamer)"));
    unload(index);
  }
  resident_memory_.clear();
  shards_ = nullptr;
}

void PlacedWeights::unload(size_t block) const {
  host_store_ ? residencies_[block]->attach(host_store_->copy_of(block))
              : residencies_[block]->evict();
}

NamedTensors PlacedWeights::copy_values(size_t block, NamedTensors tensors) const {
  if (host_store_ || !residencies_[block]) return {};
  std::erase_if(tensors,
                [&](const auto& named) { return !residencies_[block]->manages(named.second); });
  if (tensors.empty()) return {};
  return Residency::views_in(store_->pull(block).memory(), tensors);
}

void PlacedWeights::keep_resident(size_t block, const at::Tensor& tensor) {
  if (host_store_ || !residencies_[block] || !residencies_[block]->manages(tensor)) return;
  resident_bytes_ += Residency::make_resident(tensor, store_->pull(block).memory());
}

void PlacedWeights::check_model_of(const Source& source) const {
  if (model_.matched) return;
  if (strict_) check_all_used(source, model_);
  check_ties(source, model_.named_as_in(source.layout()), original_layout_);
}

void PlacedWeights::check_blocks_in(const Source& source) const {
  if (!source_) throw InvalidArgumentError("only a model that streams from a source can change it");
  for (const auto& layout : streamed_) {
    if (layout) check_can_fill(source, *layout);
  }
}

void PlacedWeights::check_new_source(const Source& source) const {
  check_blocks_in(source);
  for (size_t index = 0; index < parts_.saved().size(); ++index) {
    // The program may have resized a resident tensor.
    if (!is_streamed(index)) check_can_fill(source, describe(parts_.all()[index].tensors));
  }
  check_model_of(source);
}

void PlacedWeights::change_source(std::shared_ptr<const Source> source) {
  source_ = std::move(source);
  store_ = std::make_shared<SourceStore>(streamed_, source_);
  for (const ModelPart& part : parts_.saved()) note_change(part.tensors);
}

void PlacedWeights::reload_resident() {
  for (size_t part = 0; part < parts_.saved().size(); ++part) {
    NamedTensors tensors = parts_.all()[part].tensors;
    std::erase_if(tensors, [](const auto& named) { return is_movable(named.second); });
    if (tensors.empty()) continue;
    source_->read(borrow(tensors), std::nullopt).finish();
  }
}

void PlacedWeights::restore_block(size_t block) {
  Residency& residency = *residencies_[block];
  if (has_source_) residency.attach(store_->pull(block).memory());
  const Status unpacked = attempt(
      [&] { unpack(residency.tensors(), *parts_.blocks()[block].original, original_device_); });
  if (has_source_) residency.evict();
  unpacked.check();
  residencies_[block] = nullptr;
}

Status PlacedWeights::return_to_model(bool restore) {
  // From here on only a block's tensors hold its host copy, so each copy is freed as soon as the
  // block has been restored.
  if (host_store_) store_ = host_store_ = nullptr;
  const bool keeps_blocks = restore || !has_source_;
  Status outcome;
  try {
    for (size_t block = 0; keeps_blocks && block < residencies_.size(); ++block) {
      if (residencies_[block]) restore_block(block);
    }
  } catch (const Error&) {
    outcome = Status::current().within("offloaded blocks are left ",
                                       has_source_ ? "on the meta device" : "in host memory");
  }
  abandon();

  for (size_t index = 0; index < packed_.size(); ++index) {
    const ModelPart& part = parts_.all()[index];
    if (!keeps_blocks && !part.path.empty() && !is_streamed(index)) {
      rebind_to_meta(part.tensors);
    } else if (packed_[index]) {
      const Status unpacked =
          attempt([&] { unpack(part.tensors, *part.original, original_device_); });
      if (!unpacked.ok()) outcome = unpacked.within("resident tensors are left where they ran");
    }
  }
  try {
    if (store_) store_->close();
  } catch (const Error&) {
    if (outcome.ok()) outcome = Status::current().within("the ranks did not all detach");
  }
  return outcome;
}

void PlacedWeights::abandon() {
  for (auto& residency : residencies_) {
    if (residency && has_source_) rebind_to_meta(residency->tensors());
    residency = nullptr;
  }
}

}  // namespace towline
