#include <algorithm>
#include <bit>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/storage/layout/changes/change_adder.hpp>

namespace towline {
namespace {

template <class Element>
void add_on_host(std::span<const Change> changes) {
  constexpr size_t kFetchedAhead = 16;
  for (size_t index = 0; index < changes.size(); ++index) {
    const uint64_t ahead = changes[std::min(index + kFetchedAhead, changes.size() - 1)].offset;
    __builtin_prefetch(Region{ahead, 0}.pointer(), 1);
    void* element = Region{changes[index].offset, 0}.pointer();
    Element bits;
    std::memcpy(&bits, element, sizeof bits);
    bits = static_cast<Element>(bits + changes[index].value);
    std::memcpy(element, &bits, sizeof bits);
  }
}

[[noreturn]] void throw_misplaced() {
  throw FormatError("a list of changes does not fit the memory that it is for");
}

}  // namespace

void ChangeAdder::add(const ChangeBlock& block, const Memory& into, uint64_t shift) {
  decode_changes(block, shift + into.size(), changes_);
  if (changes_.empty()) return;
  if (block.values != ChangeValues::kDifferences || block.region.start < shift) throw_misplaced();
  Memory::Locator locator(into);
  const std::span first = locator.at(block.region.start - shift);
  Device* device = into.spans()[locator.index()].owner->device();
  if (first.size() >= block.region.size) {
    const uint64_t to_address = reinterpret_cast<uintptr_t>(first.data()) - block.region.start;
    for (Change& change : changes_) change.offset += to_address;
  } else {
    for (Change& change : changes_) {
      const std::span bytes = locator.at(change.offset - shift);
      if (bytes.size() < block.width || into.spans()[locator.index()].owner->device() != device)
        throw_misplaced();
      change.offset = reinterpret_cast<uintptr_t>(bytes.data());
    }
  }
  if (device != nullptr) {
    add_on_device(*device, block.width);
    return;
  }
  (block.width == 1   ? add_on_host<uint8_t>
   : block.width == 2 ? add_on_host<uint16_t>
   : block.width == 4 ? add_on_host<uint32_t>
                      : add_on_host<uint64_t>)(changes_);
}

void ChangeAdder::add_on_device(Device& device, uint8_t width) {
  const uint64_t size = changes_.size() * sizeof(Change);
  if (!pinned_ || pinned_->size() < size) {
    pinned_ = Allocation::create(std::bit_ceil(size), Location::pinned(device));
  }
  std::memcpy(pinned_->data(), changes_.data(), size);
  std::shared_ptr<Stream>& stream = streams_[&device];
  if (!stream) stream = device.make_stream();
  // Whatever fails, no kernel may be left using the memory.
  const std::shared_ptr<void> drained(nullptr, [&](void* /*nothing*/) { stream->drain(); });
  stream->add({pinned_->region().start, changes_.size(), width});
  stream->mark()->wait();
}

}  // namespace towline
