#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/transport/control/shared_buffers.hpp>

namespace towline {

std::string SharedBuffers::describe(const Memory& memory) {
  std::map<const Allocation*, uint64_t> numbers;
  Encoder buffers;
  Encoder parts;
  for (const Span& span : memory.spans()) {
    const Allocation& owner = *span.owner;
    if (owner.device() == nullptr) return {};
    const auto [number, added] = numbers.emplace(&owner, numbers.size());
    if (added && !attempt([&] { buffers.put_string(owner.device()->share(owner)); }).ok())
      return {};
    if (added) buffers.put(owner.size());
    parts.put(Part{number->second, {span.region().start - owner.region().start, span.size}});
  }
  return Encoder().put_string(buffers.take()).take() + parts.take();
}

SharedBuffers::SharedBuffers(std::string_view described, uint64_t size) {
  Decoder in(described);
  for (Decoder listed(in.get_string()); !listed.empty();) {
    buffers_.push_back({std::string(listed.get_string()), listed.get<uint64_t>()});
  }
  while (!in.empty()) {
    const auto [buffer, offsets] = parts_.emplace_back(in.get<Part>());
    if (buffer >= buffers_.size() || offsets.start > buffers_[buffer].size ||
        offsets.size > buffers_[buffer].size - offsets.start) {
      throw FormatError("the grant's parts lie outside its buffers");
    }
    size -= std::min(size, offsets.size);
  }
  if (size > 0) throw FormatError("the grant's buffers do not cover its layout");
}

Memory SharedBuffers::open(Device& device) const {
  std::vector<std::shared_ptr<Allocation>> opened;
  opened.reserve(buffers_.size());
  for (const auto& [handle, size] : buffers_) opened.push_back(device.open(handle, size));
  std::vector<Span> spans;
  spans.reserve(parts_.size());
  for (const auto& [buffer, offsets] : parts_) {
    spans.push_back({opened[buffer]->data() + offsets.start, offsets.size, opened[buffer]});
  }
  return Memory(std::move(spans));
}

Memory SharedBuffers::map(Device& device) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, added] = mapped_.try_emplace(&device);
  std::pair<Status, Memory>& found = entry->second;
  if (added) found.first = attempt([&] { found.second = open(device); });
  found.first.check();
  return found.second;
}

bool SharedBuffers::is_mapped() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(mapped_, [](const auto& each) { return each.second.first.ok(); });
}

void SharedBuffers::unmap() {
  const std::scoped_lock lock(mutex_);
  mapped_.clear();
}

}  // namespace towline
