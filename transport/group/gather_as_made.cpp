// This file has the two sides of `Group::gather_as_made`, in which each rank writes its pieces to
// the root as it makes them.

#include <towline/transport/group/collective.hpp>
#include <towline/transport/io/scoped_transfers.hpp>

namespace towline {
namespace {

const Layout::Entry& place_of(const std::string& name, const Layout& places) {
  const Layout::Entry* place = places.find(name);
  if (place == nullptr) throw MismatchError("the root has no place for tensor ", quote(name));
  return *place;
}

}  // namespace

void Collective::receive_pieces(const std::string& call, const Make& make,
                                const std::function<TensorSet()>& places) {
  std::optional<TensorSet> piece = make();
  const TensorSet all = places();
  all.memory().note_write();
  send_offers(call, SendList(size(), &all), true);
  for (; piece; piece = make()) {
    // The tensors are copied one at a time, since the bytes between two places are not padding.
    for (const Layout::Entry& entry : piece->layout().entries()) {
      const std::vector one{place_of(entry.name, all.layout())};
      piece->copy_to({std::make_shared<Layout>(one), all.memory()});
    }
    piece.reset();
    mesh_.check_failure(members_, exchange_name_);
  }
  collect_offers(call);
  finish_exchange();
}

void Collective::send_pieces(const std::string& call, int root, const Make& make) {
  send_offers(call);
  std::string grant;
  std::optional<Layout> places;
  std::vector<TensorSet> ready;
  ScopedTransfers writes;
  const auto write_ready = [&] {
    if (!places) {
      const CollectiveOffer offer = collect_offers(call)[root];
      grant = offer.grant;
      places = Layout::parse(offer.layout);
    }
    for (TensorSet& piece : std::exchange(ready, {})) {
      for (const Layout::Entry& entry : piece.layout().entries()) place_of(entry.name, *places);
      writes.push_back(mesh_.peer(members_[root]).write(grant, std::move(piece)));
    }
  };
  while (std::optional<TensorSet> piece = make()) {
    ready.push_back(std::move(*piece));
    mesh_.check_failure(members_, exchange_name_);
    if (places || mesh_.has_arrived(members_[root], RankMessageKind::kOffer, exchange_name_))
      write_ready();
  }
  write_ready();
  for (const Transfer& write : writes) attribute_to(root, [&] { write.wait(); }, "to");
  finish_exchange();
}

}  // namespace towline
