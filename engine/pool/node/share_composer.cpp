#include <algorithm>

#include <towline/common/parallel.hpp>
#include <towline/engine/pool/node/share_composer.hpp>
#include <towline/storage/layout/copy.hpp>

namespace towline::pooling {

ShareComposer::ShareComposer(NodeContext& node, const ComposeShareRequest& request, Arc arc)
    : node_(node), request_(request) {
  const VersionRecord& draft = request.draft;
  residents_.reserve(request.ingredients.size());
  for (const ShareIngredient& ingredient : request.ingredients) {
    Plan plan;
    for (const Run& run : ingredient.runs) plan.add(run);
    if (!plan.fits(ingredient.record.info.nbytes, draft.info.nbytes)) {
      throw FormatError("the runs of an ingredient leave its version, or the draft");
    }
    parts_.push_back(plan.split(Plan::Side::kDestination, draft.extent_size));
    residents_.emplace_back(node.shares, ingredient.record.content);
  }
  for (const uint32_t extent : extents_on(draft, arc)) {
    ComposedSlot& slot = slots_.emplace_back(extent);
    const Region region = extent_region(draft, extent);
    for (size_t index = 0; index < parts_.size(); ++index) {
      const auto part = parts_[index].find(extent);
      if (part == parts_[index].end()) continue;
      const ShareIngredient& ingredient = request.ingredients[index];
      slot = {extent};
      if (!ingredient.may_be_shared || request.takes_changes) continue;
      if (part->second.runs() != plan_range(region.start, region.start, region.size).runs())
        continue;
      // The ingredient's extents may be larger or smaller than the draft's.
      const uint64_t start = region.start % ingredient.record.extent_size;
      const auto* found = residents_[index].find(region.start / ingredient.record.extent_size);
      if (found == nullptr || start + region.size > found->size) continue;
      slot.charge = node.shares.charge_for(ingredient.record.content, *found->owner);
      if (slot.charge) slot.shared = Span{found->data + start, region.size, found->owner};
    }
    if (!slot.shared) own_size_ += region.size;
  }
}

void ShareComposer::fill_slots(std::span<const ComposedSlot> slots, const Memory& into) const {
  struct LocalCopy {
    Span source;
    Plan plan;
  };
  const VersionRecord& draft = request_.draft;
  for (size_t index = 0; index < parts_.size(); ++index) {
    const VersionRecord& record = request_.ingredients[index].record;
    Plan plan;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const auto part = parts_[index].find(slots[slot].extent);
      if (part == parts_[index].end()) continue;
      add_in_slot(plan, part->second, Plan::Side::kDestination, draft, slots[slot].extent, slot);
    }
    std::vector<LocalCopy> local;
    Plan remote;
    for (const auto& [extent, part] : plan.split(Plan::Side::kSource, record.extent_size)) {
      if (const auto* found = residents_[index].find(extent)) {
        add_in_slot(local.emplace_back(*found).plan, part, Plan::Side::kSource, record, extent, 0);
      } else {
        for (const Run& run : part.runs()) remote.add(run);
      }
    }
    for_each_in_parallel(local.size(), plan.nbytes() - remote.nbytes(), [&](size_t copy) {
      copy_now(local[copy].plan, Memory({local[copy].source}), into);
    });
    if (remote.nbytes() == 0) continue;
    node_.fetcher
        .fetch(std::make_shared<LiveExtentMap>(record), remote, into,
               {.checksum = true, .once = true})
        .finish();
    node_.copied += remote.nbytes();
  }
}

void ShareComposer::fill(ResidentMemory& resident) const {
  std::vector<ComposedSlot> own;
  std::ranges::copy_if(slots_, std::back_inserter(own),
                       [](const ComposedSlot& slot) { return !slot.shared; });
  fill_slots(own, resident.memory);
  if (own.size() == slots_.size()) return;

  std::vector<Span> spans;
  uint64_t used = 0;
  for (const ComposedSlot& slot : slots_) {
    const uint64_t size = extent_region(request_.draft, slot.extent).size;
    const Span next =
        slot.shared ? *slot.shared
                    : Span{resident.bytes().data() + used, size, resident.memory.spans()[0].owner};
    if (!slot.shared) used += size;
    if (slot.shared) resident.shared_charges[next.owner.get()] = slot.charge;
    if (!spans.empty() && spans.back().owner == next.owner &&
        spans.back().region().end() == next.region().start) {
      spans.back().size += size;
    } else {
      spans.push_back(next);
    }
  }
  resident.memory = Memory(std::move(spans));
}

void ShareComposer::fill(ShareFile& file) const {
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    // The buffer is new each time, so that bytes which no ingredient gives are zeros.
    const auto buffer = Allocation::create(extent_region(request_.draft, slots_[slot].extent).size);
    fill_slots(std::span(slots_).subspan(slot, 1), Memory(buffer));
    file.write(slot, {buffer->data(), buffer->size()});
  }
}

}  // namespace towline::pooling
