#include <algorithm>

#include <towline/transport/control/shared_buffers.hpp>

namespace towline {

std::string SharedBuffers::describe(const Memory& memory) {
  std::map<const Allocation*, uint64_t> numbers;
  SharedBufferList list;
  for (const Span& span : memory.spans()) {
    const Allocation& owner = *span.owner;
    if (owner.device() == nullptr) return {};
    const auto [number, added] = numbers.emplace(&owner, numbers.size());
    std::string handle;
    if (added && !attempt([&] { handle = owner.device()->share(owner); }).ok()) return {};
    if (added) list.buffers.value.push_back({std::move(handle), owner.size()});
    list.parts.push_back({number->second, {span.region().start - owner.region().start, span.size}});
  }
  return encode(list);
}

SharedBuffers::SharedBuffers(std::string_view described, uint64_t size)
    : described_(decode<SharedBufferList>(described)) {
  const std::vector<SharedBuffer>& buffers = described_.buffers.value;
  for (const auto& [buffer, offsets] : described_.parts) {
    if (buffer >= buffers.size() || offsets.start > buffers[buffer].size ||
        offsets.size > buffers[buffer].size - offsets.start) {
      throw FormatError("the grant's parts lie outside its buffers");
    }
    size -= std::min(size, offsets.size);
  }
  if (size > 0) throw FormatError("the grant's buffers do not cover its layout");
}

Memory SharedBuffers::open(Device& device) const {
  std::vector<std::shared_ptr<Allocation>> opened;
  opened.reserve(described_.buffers.value.size());
  for (const auto& [handle, size] : described_.buffers.value)
    opened.push_back(device.open(handle, size));
  std::vector<Span> spans;
  spans.reserve(described_.parts.size());
  for (const auto& [buffer, offsets] : described_.parts) {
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
