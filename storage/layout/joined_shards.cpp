#include <towline/common/error.hpp>
#include <towline/storage/layout/joined_shards.hpp>

namespace towline {
namespace {

JoinedShards shards_of(const Layout& source, const Excerpt& part) {
  if (!part.parts.empty()) return join_parts(source, part.parts, part.dim, part.stacks);
  const Layout::Entry* entry = source.find(part.name);
  if (entry == nullptr) throw_missing_tensor(part.name, source, "source");
  const View view = part.of(entry->view);
  return {view.dtype, view.shape, {{view, Dims(view.shape.size())}}};
}

/// Gives the tensor a new dimension of size 1.
void unsqueeze(JoinedShards& tensor, int64_t dim) {
  const auto at = static_cast<int64_t>(checked_dim(dim, Dims(tensor.shape.size() + 1, 1)));
  const auto insert = [at](Dims& dims, int64_t value) { dims.insert(dims.begin() + at, value); };
  insert(tensor.shape, 1);
  for (Shard& shard : tensor.shards) {
    insert(shard.view.shape, 1);
    insert(shard.view.strides, 1);
    insert(shard.origin, 0);
  }
}

void append(JoinedShards& whole, JoinedShards next, size_t dim) {
  Dims alike = next.shape;
  if (alike.size() == whole.shape.size()) alike[dim] = whole.shape[dim];
  if (alike != whole.shape || whole.dtype != next.dtype) {
    throw MismatchError("its parts, ", whole.dtype.name(), format_dims(whole.shape), " and ",
                        next.dtype.name(), format_dims(next.shape), ", cannot be joined along dim ",
                        dim);
  }
  for (Shard& shard : next.shards) {
    shard.origin[dim] += whole.shape[dim];
    whole.shards.push_back(std::move(shard));
  }
  whole.shape[dim] += next.shape[dim];
}

}  // namespace

JoinedShards join_parts(const Layout& source, std::span<const Excerpt> parts, int64_t dim,
                        bool stacks) {
  const auto take = [&](const Excerpt& part) {
    JoinedShards tensor = shards_of(source, part);
    if (stacks) unsqueeze(tensor, dim);
    return tensor;
  };
  JoinedShards whole = take(parts.front());
  for (const Excerpt& part : parts.subspan(1)) {
    const size_t along = checked_dim(dim, whole.shape);
    append(whole, take(part), along);
  }
  return whole;
}

void throw_missing_tensor(std::string_view name, const Layout& in, std::string_view side) {
  const auto& entries = in.entries();
  const std::string has =
      entries.empty() ? "none" : text(entries.size(), ", the first ", quote(entries[0].name));
  if (name.empty()) {
    throw NotFoundError("one unnamed tensor was given, but the ", side, " has ", has,
                        " (pass a mapping of names to tensors)");
  }
  throw NotFoundError("the ", side, " has no tensor ", quote(name), " (it has ", has, ")");
}

}  // namespace towline
