#include "support/paged.hpp"

#include <map>
#include <numeric>

#include <towline/storage/layout/packing.hpp>

#include "support/devices.hpp"
#include "support/patterns.hpp"

namespace towline::test {
namespace {

Dims all_pages(const Paged::Spec& spec) {
  Dims pages(spec.pages);
  std::iota(pages.begin(), pages.end(), 0);
  return pages;
}

}  // namespace

Paged::Paged(Spec spec)
    : spec_(std::move(spec)), own_heads_(std::max<int64_t>(1, spec_.heads / spec_.ranks)) {
  const std::map<char, int64_t> sizes{{'k', 2},
                                      {'p', spec_.pages},
                                      {'t', spec_.page_size},
                                      {'h', own_heads_},
                                      {'d', spec_.head_size}};
  Dims shape;
  for (const char letter : spec_.layout) shape.push_back(sizes.at(letter));
  std::vector<Layout::Entry> entries;
  while (entries.size() < spec_.layers * options().tensors_per_layer) {
    entries.push_back({text(entries.size()), View::contiguous(DType::named("int32"), shape)});
  }
  tensors_ = TensorSet::allocate(pack_separately(std::move(entries)), test_location());
  blank(all_pages(spec_));
}

KvCacheOptions Paged::options() const {
  const size_t each = spec_.layout.find('k') == std::string::npos ? 2 : 1;
  return {spec_.layout, each, spec_.rank, spec_.ranks, spec_.heads};
}

template <class Visit>
void Paged::each_word(const TensorSet& host, uint64_t request, const Stretch& stretch,
                      Visit visit) const {
  const auto step = [&](char letter) {
    const size_t dim = spec_.layout.find(letter);
    return dim == std::string::npos ? 0 : host.layout().entries()[0].view.strides[dim];
  };
  const std::array steps{step('k'), step('p'), step('t'), step('h'), step('d')};
  const int64_t first_head = spec_.rank * spec_.heads / spec_.ranks;
  const bool apart = options().tensors_per_layer == 2;
  for (int64_t half = 2 * stretch.first_layer; half / 2 < std::min(stretch.end_layer, spec_.layers);
       ++half) {
    auto* words = reinterpret_cast<uint32_t*>(host.bytes(text(apart ? half : half / 2)).data());
    for (int64_t token = stretch.start; token < stretch.stop; ++token) {
      for (int64_t head = 0; head < own_heads_; ++head) {
        uint32_t* row = words + half % 2 * steps[0] +
                        stretch.pages[token / spec_.page_size] * steps[1] +
                        token % spec_.page_size * steps[2] + head * steps[3];
        const uint64_t place = ((request * 1021 + half) * 65521 + token) * 251 + first_head + head;
        const auto base = static_cast<uint32_t>(place * 0x9e3779b97f4a7c15 >> 32U) | 1U;
        for (int64_t index = 0; index < spec_.head_size; ++index) {
          visit(row[index * steps[4]], base + 2 * static_cast<uint32_t>(index));
        }
      }
    }
  }
}

void Paged::change(const std::function<void(const TensorSet& host)>& edit) const {
  const TensorSet host = on_host(tensors_);
  edit(host);
  if (tensors_.memory().on_device()) host.copy_to(tensors_);
}

Paged::Stretch Paged::whole(Dims pages) const {
  const int64_t tokens = std::ssize(pages) * spec_.page_size;
  return {std::move(pages), 0, tokens};
}

void Paged::write(uint64_t request, const Stretch& stretch) const {
  change([&](const TensorSet& host) {
    each_word(host, request, stretch, [](uint32_t& word, uint32_t value) { word = value; });
  });
}

void Paged::blank(const Dims& pages) const {
  change([&](const TensorSet& host) {
    each_word(host, 0, whole(pages), [](uint32_t& word, uint32_t /*value*/) { word = kBlank; });
  });
}

Paged::Tally Paged::tally(uint64_t request, const Stretch& stretch) const {
  Tally found;
  each_word(on_host(tensors_), request, stretch, [&](uint32_t word, uint32_t value) {
    ++(word == value    ? found.own
       : word == kBlank ? found.blank
       : word == 0      ? found.zero
                        : found.foreign);
  });
  return found;
}

bool Paged::holds(uint64_t request, const Stretch& stretch) const {
  const Tally found = tally(request, stretch);
  return found.blank + found.zero + found.foreign == 0;
}

bool Paged::is_blank(const Dims& pages) const {
  const Tally found = tally(0, whole(pages));
  return found.own + found.zero + found.foreign == 0;
}

bool Paged::holds_only(uint64_t request, const Stretch& stretch) const {
  const Tally everywhere = tally(request, whole(all_pages(spec_)));
  return holds(request, stretch) &&
         everywhere.own + everywhere.zero + everywhere.foreign == tally(request, stretch).own;
}

}  // namespace towline::test
