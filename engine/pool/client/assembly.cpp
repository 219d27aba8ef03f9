#include <algorithm>
#include <map>

#include <towline/common/codec.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/pool/client/assembly.hpp>
#include <towline/storage/layout/box.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline::pooling {
namespace {

/// An entry of a rank's manifest.
struct Offer {
  size_t rank;
  size_t entry;
};

class Assembler {
 public:
  explicit Assembler(std::span<const Manifest> ranks) : ranks_(ranks), loads_(ranks.size()) {
    std::unordered_map<std::string_view, size_t> numbers;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const auto& entries = ranks[rank].layout->entries();
      duties_.emplace_back((entries.size() + 7) / 8, '\0');
      for (size_t entry = 0; entry < entries.size(); ++entry) {
        const auto [found, added] = numbers.emplace(entries[entry].name, offers_.size());
        if (added) offers_.emplace_back();
        offers_[found->second].push_back({rank, entry});
      }
    }
  }

  Assembly run() {
    std::vector<Layout::Entry> entries;
    // Each starts where the last ended, unless it is tied; packing then keeps the ties.
    uint64_t end = 0;
    std::map<std::pair<size_t, uint64_t>, size_t> by_place;
    for (size_t tensor = 0; tensor < offers_.size(); ++tensor) {
      std::vector<Offer>& offers = offers_[tensor];
      const Offer first = offers.front();
      attempt([&] { check_alike(offers); })
          .within(text("tensor ", quote(entry(first).name)))
          .check();
      entries.push_back(
          {entry(first).name, View::contiguous(view(first).dtype, position(first).whole, end)});
      std::erase_if(offers, [&](Offer offer) { return view(offer).numel() == 0; });
      if (!offers.empty()) {
        const size_t twin =
            by_place.try_emplace({offers[0].rank, view(offers[0]).offset}, tensor).first->second;
        if (twin != tensor && are_tied(offers_[twin], offers)) {
          entries.back().view = entries[twin].view;
          continue;
        }
      }
      View& whole = entries.back().view;
      attempt([&] { assign(offers, whole.numel()); })
          .within(text("tensor ", quote(entry(first).name)))
          .check();
      end = align_up(end + whole.region().size, kAlignment);
    }
    return {pack_layout(Layout(std::move(entries))), std::move(duties_)};
  }

 private:
  const Layout::Entry& entry(Offer offer) const {
    return ranks_[offer.rank].layout->entries()[offer.entry];
  }
  const View& view(Offer offer) const { return entry(offer).view; }
  const Position& position(Offer offer) const { return ranks_[offer.rank].positions[offer.entry]; }

  void check_alike(const std::vector<Offer>& offers) const {
    const auto spell = [&](Offer offer) {
      return text(view(offer).dtype.name(), format_dims(position(offer).whole), " on rank ",
                  offer.rank);
    };
    for (const Offer offer : offers) {
      if (view(offer).dtype != view(offers[0]).dtype ||
          position(offer).whole != position(offers[0]).whole) {
        throw MismatchError("it is ", spell(offers[0]), " and ", spell(offer));
      }
    }
  }

  bool are_tied(const std::vector<Offer>& first, const std::vector<Offer>& second) const {
    return std::ranges::equal(first, second, [&](Offer one, Offer other) {
      return one.rank == other.rank && view(one) == view(other) && position(one) == position(other);
    });
  }

  void assign(const std::vector<Offer>& offers, uint64_t numel) {
    std::map<Box, Offer> writers;
    for (const Offer offer : offers) {
      Offer& writer =
          writers.try_emplace({position(offer).origin, view(offer).shape}, offer).first->second;
      // Whole tensors may differ by rank, as running statistics do, and must be of one rank's
      // state.
      if (view(offer).numel() < numel && loads_[offer.rank] < loads_[writer.rank]) writer = offer;
    }
    std::vector<Box> boxes;
    for (const auto& [box, writer] : writers) {
      boxes.push_back(box);
      loads_[writer.rank] += box.numel() * view(writer).dtype.size();
      char& bits = duties_[writer.rank][writer.entry / 8];
      bits = static_cast<char>(static_cast<uint8_t>(bits) | 1U << writer.entry % 8);
    }
    check_cover(boxes, numel);
  }

  std::span<const Manifest> ranks_;
  /// For each tensor, in order of rank.
  std::vector<std::vector<Offer>> offers_;
  std::vector<uint64_t> loads_;
  std::vector<std::string> duties_;
};

}  // namespace

Manifest Manifest::of(std::shared_ptr<const Layout> layout, const Positions& positions) {
  for (const auto& [name, position] : positions) {
    const Layout::Entry* entry = layout->find(name);
    if (entry == nullptr)
      throw NotFoundError("there is a position for ", quote(name), " but no such tensor");
    attempt([&] { position.check(entry->view.shape); })
        .within(text("tensor ", quote(entry->name)))
        .check();
  }
  Manifest manifest{std::move(layout), {}};
  for (const auto& [name, view] : manifest.layout->entries()) {
    const auto found = positions.find(name);
    manifest.positions.push_back(
        found != positions.end() ? found->second : Position{Dims(view.shape.size()), view.shape});
  }
  return manifest;
}

std::string Manifest::serialize() const {
  Encoder out;
  out.put_string(layout->serialize());
  for (const auto& [origin, whole] : positions) {
    for (size_t dim = 0; dim < origin.size(); ++dim) out.put(origin[dim]).put(whole[dim]);
  }
  return out.take();
}

Manifest Manifest::parse(std::string_view bytes) {
  Decoder in(bytes);
  Manifest manifest{std::make_shared<const Layout>(Layout::parse(in.get_string())), {}};
  for (const auto& [name, view] : manifest.layout->entries()) {
    Position& position = manifest.positions.emplace_back();
    for (size_t dim = 0; dim < view.shape.size(); ++dim) {
      position.origin.push_back(in.get<int64_t>());
      position.whole.push_back(in.get<int64_t>());
    }
    position.check(view.shape);
  }
  return manifest;
}

Assembly Assembly::of(std::span<const Manifest> ranks) { return Assembler(ranks).run(); }

Plan plan_duties(const Manifest& mine, std::string_view duties, const Layout& whole) {
  Plan plan;
  const auto& entries = mine.layout->entries();
  for (size_t index = 0; index < entries.size(); ++index) {
    if ((static_cast<uint8_t>(duties.at(index / 8)) & 1U << index % 8) == 0) continue;
    const auto& [name, view] = entries[index];
    plan.add(view, whole.find(name, index)->view.slice(mine.positions[index].origin, view.shape));
  }
  return plan;
}

}  // namespace towline::pooling
