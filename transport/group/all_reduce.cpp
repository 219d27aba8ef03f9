#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/group/arithmetic.hpp>
#include <towline/transport/group/collective.hpp>

namespace towline {
namespace {

/// Up to this many bytes, every rank reduces the whole input and not just its own shard.
constexpr uint64_t kLargestWhole = 64 * kKiB;

/// Returns a row-major copy in which no tensor shares bytes with another.
TensorSet flatten(const TensorSet& tensors, Location location) {
  std::vector<Layout::Entry> entries;
  for (const auto& [name, view] : tensors.layout().entries()) {
    reducer_for(view.dtype);  // This throws now for a dtype that cannot be reduced.
    entries.push_back({name, View::contiguous(view.dtype, view.shape)});
  }
  TensorSet flat = TensorSet::allocate(pack_separately(std::move(entries)), location);
  plan_copy(flat.layout(), tensors.layout());  // This throws now if the copy back would fail.
  tensors.copy_to(flat);
  return flat;
}

/// Returns one of `count` nearly equal parts of each tensor. The result has no padding, since the
/// bytes between its tensors belong to other shards.
TensorSet shard_of(const TensorSet& flat, uint64_t index, uint64_t count) {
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

std::string describe_reduction(const Layout& layout, Reduction reduction) {
  constexpr std::array kNames{"sum", "min", "max"};
  const std::string call = text("all_reduce (", kNames.at(static_cast<size_t>(reduction)), ") on ");
  if (layout.entries().size() == 1) {
    const View& view = layout.entries()[0].view;
    return text(call, view.dtype.name(), ' ', format_dims(view.shape));
  }
  uint64_t digest = 0;  // A sum does not depend on the order in which a rank lists its tensors.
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

void Collective::all_reduce(const TensorSet& tensors, Reduction reduction) {
  // NCCL would need another communicator to reduce over fewer than all ranks.
  const bool asks_nccl = mesh_.started_nccl() && size() == mesh_.size();
  Device* device = asks_nccl ? tensors.memory().sole_device() : nullptr;
  TensorSet flat = flatten(tensors, Location::scratch(device));
  const std::string call = describe_reduction(flat.layout(), reduction);
  if (asks_nccl && all_reduce_on_nccl(call, flat, reduction)) {
    flat.copy_to(tensors);
    return;
  }
  if (device != nullptr) flat = flatten(flat, {});
  uint64_t bytes = 0;
  for (const auto& entry : flat.layout().entries()) bytes += entry.view.region().size;
  const bool whole = bytes <= kLargestWhole;
  const int count = whole ? 1 : size();
  std::vector<TensorSet> shards(count);
  for (int index = 0; index < count; ++index) shards[index] = shard_of(flat, index, count);
  const TensorSet& mine = shards[whole ? 0 : self_];

  SendList send(size());
  for (int to = 0; to < size(); ++to) send[to] = to == self_ ? nullptr : &shards[whole ? 0 : to];
  std::vector<TensorSet> terms(size(), mine);
  exchange(call, send, [&](int from, const Layout* /*offered*/) -> std::optional<TensorSet> {
    if (from == self_) return std::nullopt;
    return terms[from] = TensorSet::allocate(pack_layout(mine.layout()));
  });
  for (const auto& [name, view] : mine.layout().entries()) {
    std::vector<const std::byte*> parts;
    parts.reserve(size());
    for (const TensorSet& term : terms) parts.push_back(term.bytes(name).data());
    reducer_for(view.dtype)(parts, mine.bytes(name), reduction);
  }

  if (!whole) {
    for (int to = 0; to < size(); ++to) send[to] = to == self_ ? nullptr : &mine;
    exchange(call, send, [&](int from, const Layout* /*offered*/) {
      return from == self_ ? std::nullopt : std::optional(shards[from]);
    });
  }
  flat.copy_to(tensors);
}

}  // namespace towline
