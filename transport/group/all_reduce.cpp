#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/storage/memory/reduce_elements.hpp>
#include <towline/transport/group/collective.hpp>

namespace towline {
namespace {

/// Up to this many bytes, every rank reduces the whole input and not just its own shard.
constexpr uint64_t kLargestWhole = 64 * kKiB;

ReducedType reduced_type(DType dtype) {
  using enum ReducedType;
  static constexpr auto kTypes = std::to_array<std::pair<std::string_view, ReducedType>>({
      {"float32", kFloat32},
      {"float64", kFloat64},
      {"float16", kFloat16},
      {"bfloat16", kBfloat16},
      {"int64", kInt64},
      {"int32", kInt32},
      {"int16", kInt16},
      {"int8", kInt8},
      {"uint8", kUint8},
      {"bool", kUint8},
  });
  for (const auto& [name, type] : kTypes) {
    if (name == dtype.name()) return type;
  }
  throw InvalidArgumentError("all_reduce cannot do arithmetic on ", dtype.name());
}

/// Returns the address of a tensor in a set that is one span, on the host or on a device.
std::byte* start_of(const TensorSet& tensors, const View& view) {
  return tensors.memory().spans()[0].data + view.offset;
}

/// Combines `terms`, which lie evenly spaced in one allocation, into the first. On a device this
/// only queues the work on the current stream.
void reduce_terms(std::span<const TensorSet> terms, Reduction reduction) {
  Device* device = terms[0].memory().sole_device();
  const std::shared_ptr<Stream> stream = device != nullptr ? device->current_stream() : nullptr;
  for (const auto& [name, view] : terms[0].layout().entries()) {
    if (view.numel() == 0) continue;
    const auto first = reinterpret_cast<uintptr_t>(start_of(terms[0], view));
    const uint64_t stride =
        terms.size() == 1 ? 0 : start_of(terms[1], view) - start_of(terms[0], view);
    // As in PyTorch, a sum of bools is their "or".
    const bool is_or = view.dtype.name() == "bool" && reduction == Reduction::kSum;
    const ReducedTerms all{first,
                           stride,
                           terms.size(),
                           view.numel(),
                           reduced_type(view.dtype),
                           is_or ? Reduction::kMax : reduction};
    stream ? stream->reduce(all) : reducing::reduce_elements(all);
  }
}

/// Returns a row-major copy in which no tensor shares bytes with another.
TensorSet flatten(const TensorSet& tensors, Location location) {
  std::vector<Layout::Entry> entries;
  for (const auto& [name, view] : tensors.layout().entries()) {
    reduced_type(view.dtype);  // This throws now for a dtype that cannot be reduced.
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
    spans.push_back({start_of(flat, view) + start(index) * element, length * element,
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
  Device* device = tensors.memory().sole_device();
  const TensorSet flat = flatten(tensors, Location::scratch(device));
  const std::string call = describe_reduction(flat.layout(), reduction);
  if (asks_nccl && all_reduce_on_nccl(call, flat, reduction)) {
    flat.copy_to(tensors);
    return;
  }
  uint64_t bytes = 0;
  for (const auto& entry : flat.layout().entries()) bytes += entry.view.region().size;
  const bool whole = bytes <= kLargestWhole;
  const int count = whole ? 1 : size();
  std::vector<TensorSet> shards(count);
  for (int index = 0; index < count; ++index) shards[index] = shard_of(flat, index, count);
  const TensorSet& mine = shards[whole ? 0 : self_];

  SendList send(size());
  for (int to = 0; to < size(); ++to) send[to] = &shards[whole ? 0 : to];
  const auto packed = std::make_shared<const Layout>(pack_layout(mine.layout()));
  const std::vector<TensorSet> terms =
      TensorSet::allocate_together(std::vector(size(), packed), Location::scratch(device));
  exchange(call, send, [&](int from, const Layout* /*offered*/) { return terms[from]; });
  reduce_terms(terms, reduction);
  terms[0].copy_to(mine);
  if (!whole) {
    for (int to = 0; to < size(); ++to) send[to] = to == self_ ? nullptr : &mine;
    exchange(call, send, [&](int from, const Layout* /*offered*/) {
      return from == self_ ? std::nullopt : std::optional(shards[from]);
    });
  }
  flat.copy_to(tensors);
}

}  // namespace towline
