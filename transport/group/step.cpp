#include <towline/common/codec.hpp>
#include <towline/transport/group/step.hpp>

namespace towline {
namespace {

/// Stricter than a read, which takes any part of a grant. It leaves dtypes and shapes to the read.
void check_match(const Layout* offered, const Layout* wanted) {
  const auto count = [](const Layout* layout) {
    return layout == nullptr ? "nothing" : text(layout->entries().size(), " tensors");
  };
  if (count(offered) != count(wanted)) {
    throw MismatchError("it sends ", count(offered), ", and this rank receives ", count(wanted));
  }
  if (offered == nullptr || wanted == nullptr) return;
  const bool lone = offered->entries().size() == 1 &&
                    (offered->find("") != nullptr || wanted->find("") != nullptr);
  for (const Layout::Entry& entry : wanted->entries()) {
    if (!lone && offered->find(entry.name) == nullptr) {
      throw MismatchError("it sends no tensor ", quote(entry.name));
    }
  }
}

}  // namespace

void Step::take(Mesh& mesh, const std::vector<int>& members,
                const std::function<void(Step&)>& body) {
  Step step(mesh, members);
  try {
    body(step);
  } catch (const std::exception&) {
    const Status failure = Status::current();
    const bool own = failure.code() == Code::kMismatch || failure.code() == Code::kConnection;
    mesh.report(members, step.name_, failure, own ? failure.code() : Code::kRank);
    throw;
  }
}

std::vector<Step::Offer> Step::swap_offers(const std::string& part, const std::string& call,
                                           const std::vector<const TensorSet*>& send) {
  std::map<const TensorSet*, Offer> made{{nullptr, {call, "", ""}}};
  std::vector<Offer> offers(members_.size(), {call, "", ""});
  for (size_t to = 0; to < members_.size(); ++to) {
    if (members_[to] == mesh_.rank()) continue;
    if (!made.contains(send[to])) {
      grants_.push_back(mesh_.agent().expose(text(part, to), *send[to]));
      made[send[to]] = {call, grants_.back().name(), send[to]->layout().serialize()};
    }
    const Offer& offer = made[send[to]];
    std::string body =
        Encoder().put_string(call).put_string(offer.grant).put_string(offer.layout).take();
    mesh_.post(members_[to], {Letter::Kind::kOffer, part, std::move(body)});
  }

  const auto bodies = mesh_.collect(members_, Letter::Kind::kOffer, part);
  for (size_t from = 0; from < members_.size(); ++from) {
    if (members_[from] != mesh_.rank()) {
      Decoder in(bodies.at(members_[from]));
      offers[from] = {std::string(in.get_string()), std::string(in.get_string()),
                      std::string(in.get_string())};
    }
    if (offers[from].call == offers[0].call) continue;
    mesh_.raise({Code::kMismatch,
                 printable(text("rank ", members_[0], " called ", offers[0].call, ", but rank ",
                                members_[from], " called ", offers[from].call))});
  }
  return offers;
}

void Step::read_all(const std::string& part, const std::vector<Offer>& offers,
                    const TensorSet* from_self, const Receive& receive) {
  const int size = static_cast<int>(members_.size());
  std::vector<std::pair<int, Transfer>> reads;
  int from = self_;
  try {
    // Each rank starts at its neighbour, and copies its own part while the others' are under way.
    for (int turn = 1; turn <= size; ++turn) {
      from = (self_ + turn) % size;
      std::optional<Layout> parsed;
      const Layout* offered =
          from == self_ && from_self != nullptr ? &from_self->layout() : nullptr;
      if (!offers[from].grant.empty())
        offered = &parsed.emplace(Layout::parse(offers[from].layout));
      const std::optional<TensorSet> into = receive(from, offered);
      check_match(offered, into ? &into->layout() : nullptr);
      if (!into) continue;
      if (from == self_) {
        from_self->copy_to(*into);
      } else {
        reads.emplace_back(from, mesh_.peer(members_[from]).read(offers[from].grant, *into));
      }
    }
    for (const auto& [source, read] : reads) {
      from = source;
      read.wait();
    }
  } catch (const Error& error) {
    for (const auto& [source, read] : reads) read.cancel();
    mesh_.check_failure(part);
    // An offer is only withdrawn by a rank that has failed, whose letter may still be on its way.
    if (error.code() == Code::kRevoked || error.code() == Code::kNotFound) {
      mesh_.collect({members_[from]}, Letter::Kind::kFailure, part);
    }
    Status::current().within(text("from rank ", members_[from])).check();
  } catch (...) {
    for (const auto& [source, read] : reads) read.cancel();
    throw;
  }
}

void Step::trade(const std::string& call, const std::vector<const TensorSet*>& send,
                 const Receive& receive) {
  const std::string part = text(name_, ++trades_, '/');
  read_all(part, swap_offers(part, call, send), send[self_], receive);
  for (const int member : members_) {
    if (member != mesh_.rank()) mesh_.post(member, {Letter::Kind::kDone, part});
  }
  mesh_.collect(members_, Letter::Kind::kDone, part);
  grants_.clear();
}

}  // namespace towline
