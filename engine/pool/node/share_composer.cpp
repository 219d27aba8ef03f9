#include <algorithm>

#include <towline/common/parallel.hpp>
#include <towline/engine/pool/node/share_composer.hpp>
#include <towline/storage/layout/copy.hpp>

namespace towline::pooling {

ShareComposer::ShareComposer(NodeContext& node, const ComposeShareRequest& request, Arc arc)
    : node_(node), request_(request) {
  const VersionRecord& draft = request.draft;
  residents_.reserve(request.sources.size());
  for (const ShareSource& source : request.sources) {
    Plan plan;
    for (const Run& run : source.runs) plan.add(run);
    if (!plan.fits(source.record.info.nbytes, draft.info.nbytes)) {
      throw FormatError("the runs of a source leave its version, or the draft");
    }
    parts_.push_back(plan.split(Plan::Side::kDestination, draft.extent_size));
    residents_.emplace_back(node.shares, source.record.content);
  }
  std::map<std::pair<ContentId, const Allocation*>, uint64_t> used_bytes;
  for (const uint32_t extent : extents_on(draft, arc)) {
    ComposedSlot& slot = slots_.emplace_back(extent);
    if (const auto found = find_shareable(extent)) {
      slot.shared = found->second;
      used_bytes[{found->first, slot.shared->owner.get()}] += slot.shared->size;
    }
  }
  for (const auto& [source, used] : used_bytes) {
    const auto [content, allocation] = source;
    // A share keeps all of an allocation alive, so it copies from one that it uses little of.
    if (2 * used < allocation->size()) continue;
    if (Quota::ChargePtr charge = node.shares.share_charge(content, *allocation)) {
      shared_charges_[allocation] = std::move(charge);
    }
  }
  for (ComposedSlot& slot : slots_) {
    if (slot.shared && !shared_charges_.contains(slot.shared->owner.get())) slot.shared.reset();
    if (!slot.shared) own_size_ += extent_region(draft, slot.extent).size;
  }
}

std::optional<std::pair<ContentId, Span>> ShareComposer::find_shareable(uint64_t extent) const {
  // The last source that gives any of the extent must give all of it, at the same offsets.
  size_t index = parts_.size();
  while (index > 0 && !parts_[index - 1].contains(extent)) --index;
  if (index-- == 0 || request_.takes_changes) return std::nullopt;
  const auto& [record, runs, may_be_shared] = request_.sources[index];
  const Region region = extent_region(request_.draft, extent);
  if (!may_be_shared ||
      parts_[index].at(extent).runs() != plan_range(region.start, region.start, region.size).runs())
    return std::nullopt;
  // The source's extents may be larger or smaller than the draft's.
  const uint64_t start = region.start % record.extent_size;
  const auto* found = residents_[index].find(region.start / record.extent_size);
  if (found == nullptr || start + region.size > found->size) return std::nullopt;
  return std::pair(record.content, Span{found->data + start, region.size, found->owner});
}

void ShareComposer::fill_slots(std::span<const ComposedSlot> slots, const Memory& into) const {
  struct ResidentCopy {
    Span source;
    Plan plan;
  };
  const VersionRecord& draft = request_.draft;
  for (size_t index = 0; index < parts_.size(); ++index) {
    const VersionRecord& record = request_.sources[index].record;
    Plan plan;
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const auto part = parts_[index].find(slots[slot].extent);
      if (part == parts_[index].end()) continue;
      add_in_slot(plan, part->second, Plan::Side::kDestination, draft, slots[slot].extent, slot);
    }
    std::vector<ResidentCopy> local;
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

void ShareComposer::fill(ResidentMemory& resident) {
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
    if (!spans.empty() && spans.back().owner == next.owner &&
        spans.back().region().end() == next.region().start) {
      spans.back().size += size;
    } else {
      spans.push_back(next);
    }
  }
  resident.memory = Memory(std::move(spans));
  resident.shared_charges = std::move(shared_charges_);
}

void ShareComposer::fill(ShareFile& file) const {
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    // The buffer is new each time, so that bytes which no source gives are zeros.
    const auto buffer = Allocation::create(extent_region(request_.draft, slots_[slot].extent).size);
    fill_slots(std::span(slots_).subspan(slot, 1), Memory(buffer));
    file.write(slot, {buffer->data(), buffer->size()});
  }
}

}  // namespace towline::pooling
