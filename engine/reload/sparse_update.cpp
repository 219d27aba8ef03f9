#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include <towline/common/parallel.hpp>
#include <towline/engine/pool/protocol/change_costs.hpp>
#include <towline/engine/reload/sparse_update.hpp>
#include <towline/engine/reload/tensor_changes.hpp>
#include <towline/storage/layout/changes/change_adder.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/storages.hpp>

namespace towline {

/// Tensors that are updated together, either by their changes or densely: one tensor and those that
/// share its bytes, or with a transform a whole layer.
struct SparseUpdate::TensorGroup {
  enum class GroupKind : uint8_t {
    kPlain,        ///< The version's bytes are the tensors', so differences can be added to them.
    kCast,         ///< One tensor is an elementwise cast of the version's bytes.
    kTransformed,  ///< The layer can only be left as it is, if its inputs have not changed.
    kDense,        ///< The tensors are always read densely.
  };

  const std::string& name() const { return layer->names[members[0]]; }

  const Layer* layer;
  /// These are indices into the layer's tensors.
  std::vector<size_t> members;
  GroupKind kind = GroupKind::kDense;
  /// The tensors are borrowed only once no pass runs, since a streamed model's move during one.
  TensorSet tensors = {};
  /// There is a query for each tensor that is read from the version.
  std::vector<ChangeQuery> queries = {};
  DType source_dtype = {};
  uint64_t plan_digest = 0;
  /// This is absent if the group must be read densely.
  ChangeAnswer changes = {};
  uint64_t checksum = 0;
};

namespace {

uint64_t digest_of(std::span<const ChangeQuery> queries, const Layout& source,
                   const Layout& destination, uint64_t transform_key) {
  Checksum sum;
  sum.add(std::as_bytes(std::span(&transform_key, 1)));
  for (const ChangeQuery& query : queries) sum.add(std::as_bytes(std::span(query.plan.runs())));
  const std::string layouts = source.serialize() + destination.serialize();
  sum.add(std::as_bytes(std::span(layouts)));
  return sum.value();
}

/// Returns true if the plan writes some byte twice, which would add that byte's difference twice.
bool writes_twice(const Plan& plan, const Layout& destination) {
  const std::vector<Layout::Entry>& entries = destination.entries();
  if (entries.size() == 1 && !entries[0].view.may_overlap_itself()) return false;
  std::vector<Region> written;
  for (Plan::Cursor cursor(plan); !cursor.done(); cursor.advance(cursor.piece().size)) {
    written.push_back({cursor.piece().destination, cursor.piece().size});
  }
  uint64_t distinct = 0;
  for (const Region& region : merge_regions(std::move(written))) distinct += region.size;
  return distinct < plan.nbytes();
}

bool is_lone_cast(const Layer& layer, const std::pair<std::string, at::Tensor>& tensor,
                  const Layout::Entry& input) {
  const auto formula = layer.formulas.find(tensor.first);
  const bool is_elementwise =
      formula == layer.formulas.end() ||
      (formula->second->steps.empty() &&
       formula->second->result.is_same(formula->second->inputs[0].variable));
  return is_elementwise && tensor.second.is_floating_point() &&
         c10::isFloatingType(to_scalar_type(input.view.dtype)) &&
         tensor.second.is_non_overlapping_and_dense() &&
         input.view.shape == tensor.second.sizes().vec();
}

}  // namespace

SparseUpdate::SparseUpdate(const Weights& weights, const std::vector<Layer>& layers,
                           const LoadOptions& options, HeldTensors& held)
    : weights_(weights), layers_(layers), options_(options), held_(held) {
  if (!weights.has_changes() || layers.empty()) {
    held.tensors.clear();
    return;
  }
  rate_ = held.rate != 0 ? held.rate : weights.nominal_rate();
  if (!pooling::is_worth_comparing(rate_, !layers[0].tensors[0].second.is_cpu())) {
    held.tensors.clear();
    return;
  }
  for (const Layer& layer : layers) add_groups(layer);
  ask_for_changes();
}

SparseUpdate::~SparseUpdate() = default;

void SparseUpdate::add_groups(const Layer& layer) {
  using enum TensorGroup::GroupKind;
  std::vector<std::vector<size_t>> members;
  if (options_.transform) {
    std::vector<size_t>& all = members.emplace_back(layer.tensors.size());
    std::iota(all.begin(), all.end(), 0);
  } else {
    const Layout described = describe(layer.tensors);
    for (const Layout::Extent& extent : described.extents()) {
      std::ranges::sort(members.emplace_back(extent.entries.begin(), extent.entries.end()));
    }
  }
  for (std::vector<size_t>& indices : members) {
    TensorGroup& group = groups_.emplace_back(&layer, std::move(indices));
    Layer part = layer.only(group.members);
    const auto [direct, buffered] = sort_by_route(weights_.layout(), part, options_);
    const std::vector<Layout::Entry>& inputs = buffered.entries();
    if (options_.transform) {
      // A formula may hold values that its loader took from other tensors of the version.
      const auto has_steps = [](const auto& named) { return !named.second->steps.empty(); };
      if (options_.transform_key != 0 && direct.empty() &&
          std::ranges::none_of(part.formulas, has_steps))
        group.kind = kTransformed;
    } else if (inputs.empty() && part.formulas.empty()) {
      group.kind = kPlain;
    } else if (part.tensors.size() == 1 && inputs.size() == 1 &&
               is_lone_cast(part, part.tensors[0], inputs[0])) {
      group.kind = kCast;
    }
    // Another process's reloader could add the same differences between the check and this one's.
    const auto is_shared = [](const auto& named) {
      return is_shared_memory(named.second.storage());
    };
    if (std::ranges::any_of(part.tensors, is_shared)) group.kind = kDense;
    if (group.kind == kDense) continue;

    const Layout destination = describe(part.tensors);
    const auto add_query = [&](const Layout& wanted) {
      group.source_dtype = wanted.entries()[0].view.dtype;
      group.queries.push_back(
          {0, plan_reshard(weights_.layout(), wanted, part.recipes),
           change_width(group.source_dtype.size()),
           group.kind == kCast ? ChangeValues::kNewBits : ChangeValues::kDifferences,
           group.kind == kTransformed});
    };
    if (group.kind == kPlain) {
      add_query(destination);
      if (writes_twice(group.queries[0].plan, destination)) {
        group.kind = kDense;
        group.queries.clear();
        continue;
      }
    }
    for (const auto& [name, view] : inputs)
      add_query(Layout({{name, View::contiguous(view.dtype, view.shape)}}));
    group.plan_digest = digest_of(group.queries, buffered, destination,
                                  group.kind == kTransformed ? options_.transform_key : 0);
  }
}

void SparseUpdate::ask_for_changes() {
  std::vector<ChangeQuery> queries;
  std::vector<TensorGroup*> askers;
  for (TensorGroup& group : groups_) {
    const auto held = held_.tensors.find(group.name());
    // A layer that has no inputs is transformed every time, as it is in a dense reload.
    if (held == held_.tensors.end() || held->second.plan != group.plan_digest ||
        group.queries.empty())
      continue;
    group.changes.emplace();
    group.checksum = held->second.checksum;
    for (ChangeQuery& query : group.queries) {
      query.since = held->second.version;
      queries.push_back(std::move(query));
      askers.push_back(&group);
    }
  }
  std::vector<ChangeAnswer> answers = weights_.changes(queries, rate_);
  for (size_t index = 0; index < answers.size(); ++index) {
    ChangeAnswer& changes = askers[index]->changes;
    ChangeAnswer& answer = answers[index];
    if (!answer) {
      changes.reset();
      continue;
    }
    for (const ChangeBlock& block : *answer) received_ += block.wire_size();
    if (changes) std::ranges::move(*answer, std::back_inserter(*changes));
  }
  has_any_ = !sparse_groups().empty();
}

std::vector<Layer> SparseUpdate::dense_layers() const {
  std::vector<Layer> dense;
  auto group = groups_.begin();
  for (const Layer& layer : layers_) {
    std::set<size_t> sparse;
    for (; group != groups_.end() && group->layer == &layer; ++group) {
      if (group->changes) sparse.insert(group->members.begin(), group->members.end());
    }
    std::vector<size_t> rest;
    for (size_t index = 0; index < layer.tensors.size(); ++index) {
      if (!sparse.contains(index)) rest.push_back(index);
    }
    if (!rest.empty()) dense.push_back(sparse.empty() ? layer : layer.only(rest));
  }
  return dense;
}

std::vector<SparseUpdate::TensorGroup*> SparseUpdate::groups_where(bool is_sparse) {
  std::vector<TensorGroup*> chosen;
  for (TensorGroup& group : groups_) {
    if (group.kind != TensorGroup::GroupKind::kDense && group.changes.has_value() == is_sparse)
      chosen.push_back(&group);
  }
  return chosen;
}

template <class State, class Work>
void SparseUpdate::for_each_group(std::vector<TensorGroup*> groups, const Work& work) {
  const auto size_of = [](const TensorGroup* group) { return group->tensors.memory().size(); };
  uint64_t bytes = 0;
  std::set<Device*> devices;
  for (TensorGroup* group : groups) {
    group->tensors = borrow(group->layer->only(group->members).tensors);
    bytes += size_of(group);
    devices.insert(group->tensors.memory().devices().begin(),
                   group->tensors.memory().devices().end());
  }
  for (Device* device : devices) device->current_stream()->mark()->wait();
  // The largest go first, so that the threads finish together.
  std::ranges::stable_sort(groups, std::greater{}, size_of);
  for_each_in_parallel<State>(groups.size(), bytes,
                              [&](State& state, size_t index) { work(state, *groups[index]); });
}

bool SparseUpdate::apply(const LayerLoader::LoadCallbacks& callbacks) {
  using enum TensorGroup::GroupKind;
  // Whatever fails from here on, no tensor is taken to hold a version that it does not.
  for (const Layer& layer : layers_) {
    for (const std::string& name : layer.names) held_.tensors.erase(name);
  }
  const std::vector<TensorGroup*> sparse = sparse_groups();
  if (sparse.empty()) return true;
  for (const TensorGroup* group : sparse) callbacks.on_touch(*group->layer);
  using Tools = std::pair<TensorChecksummer, ChangeAdder>;
  for_each_group<Tools>(sparse, [](Tools& tools, TensorGroup& group) {
    auto& [summer, adder] = tools;
    const std::vector<ChangeBlock> blocks = std::exchange(group.changes, std::nullopt).value();
    if (summer.checksum(group.tensors) != group.checksum) return;
    if (!blocks.empty()) group.tensors.memory().note_write();
    if (group.kind == kCast) {
      const at::Tensor& tensor = group.layer->tensors[group.members[0]].second;
      if (!assign_cast_changes(blocks, group.source_dtype, tensor)) return;
    } else {
      for (const ChangeBlock& block : blocks) adder.add(block, group.tensors.memory());
    }
    if (!blocks.empty()) group.checksum = summer.checksum(group.tensors);
    group.changes.emplace();
  });
  bool were_all_sound = true;
  for (const TensorGroup* group : sparse) {
    were_all_sound &= group->changes.has_value();
    if (group->changes)
      held_.tensors[group->name()] = {weights_.id(), group->plan_digest, group->checksum};
  }
  std::set<std::string> unfinished;
  for (const Layer& layer : dense_layers()) unfinished.insert(layer.name);
  for (const Layer& layer : layers_) {
    if (!unfinished.contains(layer.name)) callbacks.on_loaded(layer, 0);
  }
  return were_all_sound;
}

void SparseUpdate::note_dense_load(uint64_t bytes, Duration time) {
  if (const uint64_t rate = pooling::measured_rate(bytes, time)) held_.rate = rate;
  const std::vector<TensorGroup*> dense = dense_groups();
  for_each_group<TensorChecksummer>(dense, [](TensorChecksummer& summer, TensorGroup& group) {
    group.checksum = summer.checksum(group.tensors);
  });
  for (const TensorGroup* group : dense) {
    held_.tensors[group->name()] = {weights_.id(), group->plan_digest, group->checksum};
  }
}

}  // namespace towline
