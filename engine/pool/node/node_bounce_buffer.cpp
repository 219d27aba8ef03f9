#include <algorithm>
#include <utility>

#include <towline/engine/pool/node/node_bounce_buffer.hpp>
#include <towline/storage/layout/copy.hpp>

namespace towline::pooling {

NodeBounceBuffer::NodeBounceBuffer(NodeContext& node, Quota& budget, BounceBufferSpec spec)
    : node_(node), spec_(std::move(spec)) {
  const std::optional<HeldVersion> version = node.shares.find(spec_.content);
  if (!version || !version->copies.contains(spec_.arc))
    throw NotFoundError("it holds no such share");
  const VersionRecord& record = *version->record;
  copy_ = version->copies.at(spec_.arc);
  extent_size_ = record.extent_size;
  const std::vector<uint32_t>& slots = spec_.slots;
  if (slots.empty() || slots.size() > slots_per_buffer(record) || slots.back() >= spec_.arc.count ||
      std::ranges::adjacent_find(slots, std::greater_equal{}) != slots.end()) {
    throw FormatError("a window cannot have these slots");
  }
  const uint64_t last =
      std::min(extent_size_, share_size(record, spec_.arc) - slots.back() * extent_size_);
  const uint64_t size = (slots.size() - 1) * extent_size_ + last;
  buffer_.charge = budget.try_take(std::min(size, kBounceBufferBytes));
  if (!buffer_.charge) throw ResourceError("the node has no room for another window");
  buffer_.memory = Memory(Allocation::create(size));
}

void NodeBounceBuffer::open_to_read() {
  const HeldCopy copy = std::exchange(copy_, {});
  if (!copy.sealed || (!copy.memory && !copy.file)) throw NotFoundError("it holds no such share");
  if (copy.memory) {
    Plan plan;
    for (size_t index = 0; index < spec_.slots.size(); ++index) {
      const uint64_t start = index * extent_size_;
      plan.add({spec_.slots[index] * extent_size_, start,
                std::min(extent_size_, buffer_.memory.size() - start)});
    }
    copy_now(plan, *copy.memory, buffer_.memory);
  } else {
    copy.file->read(spec_.slots, buffer_.bytes().data());
    node_.served_from_disk += buffer_.memory.size();
  }
  buffer_.expose(node_.agent, bounce_grant(spec_.id));
}

void NodeBounceBuffer::open_to_write() {
  if (copy_.sealed || copy_.memory || !copy_.file)
    throw NotFoundError("it has no such draft on disk");
  buffer_.expose(node_.agent, bounce_grant(spec_.id), true);
}

void NodeBounceBuffer::store(std::span<const Run> runs) {
  if (!copy_.file) throw FormatError("this window is not for writing");
  buffer_.grant.reset();
  Plan plan;
  for (Run run : runs) {
    run.source = run.destination;
    run.source_stride = run.destination_stride;
    plan.add(run);
  }
  if (!plan.fits(buffer_.memory.size(), buffer_.memory.size()))
    throw FormatError("the runs leave the window");
  copy_.file->patch(spec_.slots, buffer_.memory, plan);
}

}  // namespace towline::pooling
