// The two sides of a gather in which the ranks write to the root as they go.

#include <towline/transport/group/step.hpp>

namespace towline {
namespace {

const Layout::Entry& place_of(const std::string& name, const Layout& places) {
  const Layout::Entry* place = places.find(name);
  if (place == nullptr) throw MismatchError("the root has no place for tensor ", quote(name));
  return *place;
}

}  // namespace

void Step::take_deliveries(const std::string& call, const Make& make,
                           const std::function<TensorSet()>& places) {
  std::optional<TensorSet> piece = make();
  const TensorSet all = places();
  post_offers(call, std::vector(members_.size(), &all), true);
  for (; piece; piece = make()) {
    // One at a time, since what lies between two places is not padding.
    for (const Layout::Entry& entry : piece->layout().entries()) {
      const std::vector one{place_of(entry.name, all.layout())};
      piece->copy_to({std::make_shared<Layout>(one), all.memory()});
    }
    piece.reset();
    mesh_.check_trouble(members_, part_);
  }
  collect_offers(call);
  finish_part();
}

void Step::deliver(const std::string& call, int root, const Make& make) {
  post_offers(call, std::vector<const TensorSet*>(members_.size()));
  std::string grant;
  std::optional<Layout> places;
  std::vector<TensorSet> ready;
  std::vector<Transfer> writes;
  const auto write_ready = [&] {
    if (!places) {
      const std::vector<Offer> offers = collect_offers(call);
      grant = offers[root].grant;
      places = Layout::parse(offers[root].layout);
    }
    for (TensorSet& piece : std::exchange(ready, {})) {
      for (const Layout::Entry& entry : piece.layout().entries()) place_of(entry.name, *places);
      writes.push_back(mesh_.peer(members_[root]).write(grant, std::move(piece)));
    }
  };
  try {
    while (std::optional<TensorSet> piece = make()) {
      ready.push_back(std::move(*piece));
      mesh_.check_trouble(members_, part_);
      if (places || mesh_.has_arrived(members_[root], Letter::Kind::kOffer, part_)) write_ready();
    }
    write_ready();
    for (const Transfer& write : writes) concerning(root, [&] { write.wait(); }, "to");
  } catch (...) {
    for (const Transfer& write : writes) write.cancel();
    throw;
  }
  finish_part();
}

}  // namespace towline
