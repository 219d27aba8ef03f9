#include <towline/common/codec.hpp>
#include <towline/engine/pool/client/plan_cache.hpp>

namespace towline::pooling {
namespace {

void put_dims(Encoder& out, const Dims& dims) {
  out.put(dims.size());
  for (const int64_t number : dims) out.put(number);
}

void put_cut(Encoder& out, const Excerpt::Narrow& narrow) { out.put(narrow); }
void put_cut(Encoder& out, const Excerpt::Select& select) { out.put(select); }

void put_cut(Encoder& out, const Excerpt::Strided& strided) {
  put_dims(out.put(strided.offset), strided.shape);
  put_dims(out, strided.strides);
}

void put_cut(Encoder& out, const Excerpt::Split& split) {
  out.put(std::array{split.dim, split.rank, split.ranks, split.heads.value_or(0)})
      .put<uint8_t>(split.heads ? 1 : 0);
}

void put_parts(Encoder& out, const std::vector<Excerpt>& parts, int64_t dim) {
  out.put(dim).put(parts.size());
  for (const Excerpt& part : parts) {
    out.put_string(part.name).put(part.cuts.size());
    for (const Excerpt::Cut& cut : part.cuts) {
      out.put(static_cast<uint8_t>(cut.index()));
      std::visit([&](const auto& kind) { put_cut(out, kind); }, cut);
    }
    out.put<uint8_t>(part.parts.empty() ? 0 : part.stacks ? 1 : 2);
    if (!part.parts.empty()) put_parts(out, part.parts, part.dim);
  }
}

std::string encode(const Recipes& recipes) {
  Encoder out;
  for (const auto& [name, recipe] : recipes.entries()) {
    put_parts(out.put_string(name), recipe.parts, recipe.dim);
    out.put<uint8_t>(recipe.position ? 1 : 0);
    if (!recipe.position) continue;
    put_dims(out, recipe.position->origin);
    put_dims(out, recipe.position->whole);
  }
  return out.take();
}

}  // namespace

std::shared_ptr<const Plan> PlanCache::get(const std::shared_ptr<const Layout>& source,
                                           const std::shared_ptr<const Layout>& wanted,
                                           const Recipes& recipes) {
  const auto& tensors = wanted->entries();
  const std::tuple key(tensors.empty() ? "" : tensors[0].name, tensors.size(),
                       source->entries().size());
  std::string encoded = encode(recipes);
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(key);
  std::shared_ptr<const Entry> entry = found == entries_.end() ? nullptr : found->second;
  lock.unlock();
  if (entry && entry->source == source &&
      (entry->wanted == wanted || entry->wanted->entries() == tensors) &&
      entry->recipes == encoded) {
    return {entry, &entry->plan};
  }

  entry = std::make_shared<const Entry>(
      Entry{source, wanted, std::move(encoded), plan_reshard(*source, *wanted, recipes)});
  lock.lock();
  if (const auto old = entries_.extract(key)) weight_ -= old.mapped()->weight();
  if (weight_ + entry->weight() > kMaxWeight) {
    entries_.clear();
    weight_ = 0;
  }
  if (entry->weight() <= kMaxWeight) {
    entries_.emplace(key, entry);
    weight_ += entry->weight();
  }
  return {entry, &entry->plan};
}

}  // namespace towline::pooling
