#include "support/patterns.hpp"

#include <algorithm>
#include <cstring>

#include <towline/common/text.hpp>
#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/layout/packing.hpp>

#include "support/devices.hpp"

namespace towline::test {
namespace {

/// Calls `visit(bytes, word, size)` for each word of each tensor, while it returns true.
template <class Visit>
bool each_word(const TensorSet& tensors, uint64_t seed, Visit visit) {
  for (const Layout::Entry& entry : tensors.layout().entries()) {
    const std::span bytes = tensors.bytes(entry.name);
    uint64_t word = seed == 0 ? 0 : std::hash<std::string>{}(text(seed, entry.name));
    const uint64_t step = seed == 0 ? 0 : 0x9e3779b97f4a7c15;
    size_t at = 0;
    for (; at + sizeof word <= bytes.size(); at += sizeof word, word += step) {
      if (!visit(&bytes[at], word, sizeof word)) return false;
    }
    if (at < bytes.size() && !visit(&bytes[at], word, bytes.size() - at)) return false;
  }
  return true;
}

Layout end_to_end(const std::vector<int64_t>& sizes) {
  std::vector<Layout::Entry> entries;
  uint64_t offset = 0;
  for (const int64_t size : sizes) {
    entries.push_back({text('t', entries.size()), View::contiguous({}, {size}, offset)});
    offset += size;
  }
  return Layout(std::move(entries));
}

TensorSet filled(TensorSet tensors, uint64_t seed) {
  fill(tensors, seed);
  return tensors;
}

}  // namespace

TensorSet scattered(const std::vector<int64_t>& sizes, uint64_t seed) {
  std::vector<Span> spans;
  for (const int64_t size : sizes) {
    if (test_device() != nullptr) {
      const auto made = Allocation::create(size, test_location());
      spans.push_back({made->data(), made->size(), made});
      continue;
    }
    const auto heap = std::make_shared<std::vector<std::byte>>(size);
    spans.push_back(
        {heap->data(), heap->size(), std::make_shared<Allocation>(heap->data(), size, heap)});
  }
  return filled({std::make_shared<Layout>(end_to_end(sizes)), Memory(std::move(spans))}, seed);
}

TensorSet packed(const std::vector<int64_t>& sizes, uint64_t seed) {
  return filled(TensorSet::allocate(pack_layout(end_to_end(sizes)), test_location()), seed);
}

TensorSet shaped(Dims shape, uint64_t seed, std::string_view dtype) {
  Layout layout({{"t0", View::contiguous(DType::named(dtype), std::move(shape))}});
  return filled(TensorSet::allocate(std::move(layout), test_location()), seed);
}

TensorSet created(uint64_t size, uint64_t seed, bool is_exportable) {
  const auto start = driver_controls().create_mappings((size - 1) / (2 * kMiB) + 1, is_exportable);
  const Span span{static_cast<std::byte*>(start.get()), size,
                  cuda::adopt(0, {reinterpret_cast<uintptr_t>(start.get()), size}, start)};
  const View view = View::contiguous({}, {static_cast<int64_t>(size)});
  TensorSet made(std::make_shared<Layout>(std::vector{Layout::Entry{"t0", view}}),
                 Memory(std::vector{span}));
  fill(made, seed);
  return made;
}

TensorSet on_host(const TensorSet& tensors) {
  if (!tensors.memory().on_device()) return tensors;
  TensorSet twin = TensorSet::allocate(tensors.shared_layout());
  tensors.copy_to(twin);
  return twin;
}

void fill(const TensorSet& tensors, uint64_t seed) {
  if (tensors.memory().on_device()) {
    filled(TensorSet::allocate(tensors.shared_layout()), seed).copy_to(tensors);
    return;
  }
  each_word(tensors, seed, [](std::byte* at, uint64_t word, size_t size) {
    std::memcpy(at, &word, size);
    return true;
  });
}

bool holds(const TensorSet& tensors, uint64_t seed) {
  return each_word(on_host(tensors), seed, [](const std::byte* at, uint64_t word, size_t size) {
    return std::memcmp(at, &word, size) == 0;
  });
}

}  // namespace towline::test
