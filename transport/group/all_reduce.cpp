#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/group/all_reduce.hpp>
#include <towline/transport/group/arithmetic.hpp>
#include <towline/transport/group/on_nccl.hpp>

namespace towline {
namespace {

constexpr uint64_t kLargestWhole = 64 * kKiB;

/// A row-major copy in which no tensor shares bytes with another.
TensorSet flatten(const TensorSet& tensors, Location location) {
  std::vector<Layout::Entry> entries;
  for (const auto& [name, view] : tensors.layout().entries()) {
    check_reducible(view.dtype);
    entries.push_back({name, View::contiguous(view.dtype, view.shape)});
  }
  TensorSet flat = TensorSet::allocate(pack_separately(std::move(entries)), location);
  plan_copy(flat.layout(), tensors.layout());  // Refuses now what it would at the end.
  tensors.copy_to(flat);
  return flat;
}

/// One of `count` nearly equal parts of each tensor. It has no padding, which would be other parts.
TensorSet share(const TensorSet& flat, uint64_t index, uint64_t count) {
  std::vector<Layout::Entry> entries;
  std::vector<Span> spans;
  uint64_t offset = 0;
  for (const auto& [name, view] : flat.layout().entries()) {
    const auto start = [&, total = view.numel()](uint64_t part) {
      return total / count * part + std::min(part, total % count);
    };
    const uint64_t length = start(index + 1) - start(index);
    entries.push_back({name, View::contiguous(view.dtype, {static_cast<int64_t>(length)}, offset)});
    if (length == 0) continue;
    const uint64_t element = view.dtype.size();
    spans.push_back({&flat.bytes(name)[start(index) * element], length * element,
                     flat.memory().spans()[0].owner});
    offset += length * element;
  }
  return {std::make_shared<Layout>(std::move(entries)), Memory(std::move(spans))};
}

std::string describe(const Layout& layout, Reduction reduction) {
  constexpr std::array kNames{"sum", "min", "max"};
  const std::string call = text("all_reduce (", kNames.at(static_cast<size_t>(reduction)), ") on ");
  if (layout.entries().size() == 1) {
    const View& view = layout.entries()[0].view;
    return text(call, view.dtype.name(), ' ', format_dims(view.shape));
  }
  uint64_t digest = 0;  // Of the set, in whatever order each rank lists it.
  for (const auto& [name, view] : layout.entries()) {
    Checksum sum;
    const std::string entry = text(name, ' ', view.dtype.name(), format_dims(view.shape));
    sum.add(std::as_bytes(std::span(entry)));
    digest += sum.value();
  }
  return text(call, layout.entries().size(), " tensors whose names, dtypes and shapes sum to ",
              digest);
}

}  // namespace

void all_reduce(Step& step, int rank, int size, const TensorSet& tensors, Reduction reduction) {
  const bool asks_nccl = step.could_reduce_on_nccl();
  Device* device = asks_nccl ? tensors.memory().sole_device() : nullptr;
  TensorSet flat = flatten(tensors, Location::scratch(device));
  const std::string call = describe(flat.layout(), reduction);
  if (asks_nccl && all_reduce_on_nccl(step, call, flat, reduction)) {
    flat.copy_to(tensors);
    return;
  }
  if (device != nullptr) flat = flatten(flat, {});
  uint64_t bytes = 0;
  for (const auto& entry : flat.layout().entries()) bytes += entry.view.region().size;
  const bool whole = bytes <= kLargestWhole;
  std::vector<TensorSet> shares;
  shares.reserve(size);
  for (int index = 0; index < (whole ? 1 : size); ++index) {
    shares.push_back(share(flat, index, whole ? 1 : size));
  }
  const TensorSet& mine = shares[whole ? 0 : rank];

  std::vector<const TensorSet*> send(size);
  for (int to = 0; to < size; ++to) send[to] = to == rank ? nullptr : &shares[whole ? 0 : to];
  std::vector<TensorSet> terms(size, mine);
  step.trade(call, send, [&](int from, const Layout* /*offered*/) -> std::optional<TensorSet> {
    if (from == rank) return std::nullopt;
    return terms[from] = TensorSet::allocate(pack_layout(mine.layout()));
  });
  for (const auto& [name, view] : mine.layout().entries()) {
    std::vector<const std::byte*> parts;
    parts.reserve(size);
    for (const TensorSet& term : terms) parts.push_back(term.bytes(name).data());
    reduce(parts, mine.bytes(name), view.dtype, reduction);
  }

  if (!whole) {
    for (int to = 0; to < size; ++to) send[to] = to == rank ? nullptr : &mine;
    step.trade(call, send, [&](int from, const Layout* /*offered*/) {
      return from == rank ? std::nullopt : std::optional(shares[from]);
    });
  }
  flat.copy_to(tensors);
}

}  // namespace towline
