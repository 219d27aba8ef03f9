#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/storage/memory/memory.hpp>

namespace towline {

Memory::Memory(const std::shared_ptr<Allocation>& allocation)
    : Memory(std::vector<Span>{{allocation->data(), allocation->size(), allocation}}) {}

Memory::Memory(std::vector<Span> spans, std::shared_ptr<const MemoryLender> lender) {
  std::vector<Device*> devices;
  bool on_host = false;
  std::erase_if(spans, [&](const Span& span) {
    Device* device = span.owner ? span.owner->device() : nullptr;
    on_host |= device == nullptr && span.size > 0;
    if (device != nullptr && std::ranges::count(devices, device) == 0) devices.push_back(device);
    return span.size == 0;
  });
  std::vector<uint64_t> starts{0};
  starts.reserve(spans.size() + 1);
  for (const Span& span : spans) {
    if (!span.owner || !span.owner->region().contains(span.region())) {
      throw InvalidArgumentError("a span must lie inside the allocation that owns it");
    }
    starts.push_back(starts.back() + span.size);
  }
  table_ = std::make_shared<SpanTable>(SpanTable{std::move(spans), std::move(starts),
                                                 std::move(lender), std::move(devices), on_host});
}

void Memory::Locator::seek(uint64_t offset) {
  const std::vector<uint64_t>& starts = memory_->table_->starts;
  if (offset == starts[index_ + 1]) {
    ++index_;
  } else {
    index_ = std::ranges::upper_bound(starts, offset) - starts.begin() - 1;
  }
}

}  // namespace towline
