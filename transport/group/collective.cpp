#include <towline/storage/layout/planner.hpp>
#include <towline/transport/group/collective.hpp>
#include <towline/transport/io/scoped_transfers.hpp>

namespace towline {
namespace {

/// Throws MismatchError unless both sides name the same tensors. A read alone would accept any part
/// of a grant. Dtypes and shapes are left for the read to check.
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

bool is_same(const TensorSet& first, const TensorSet& second) {
  return &first.layout() == &second.layout() &&
         first.memory().spans().data() == second.memory().spans().data();
}

}  // namespace

void Collective::run(Mesh& mesh, const std::vector<int>& members,
                     const std::function<void(Collective&)>& body) {
  Collective step(mesh, members);
  try {
    body(step);
  } catch (...) {
    const Status failure = Status::current();
    const bool keeps_code =
        failure.code() == Code::kMismatch || failure.code() == Code::kConnection;
    mesh.report_failure(members, step.name_, failure, keeps_code ? failure.code() : Code::kRank);
    // Once this rank has offered to use NCCL, the others may have launched an operation. They have
    // not if one of them found a mismatch, since that rank never made its own offer.
    if (step.used_nccl_ || (step.offered_nccl_ && failure.code() != Code::kMismatch)) {
      step.drop_nccl(failure.message());
    }
    throw;
  }
}

void Collective::send_offers(const std::string& call, const SendList& send, bool writable) {
  exchange_name_ = text(name_, ++exchanges_, '/');
  // Ranks that are offered the same tensors share one grant, and so get the same message.
  std::map<const TensorSet*, RankMessage> messages;
  for (int to = 0; to < size(); ++to) {
    if (to == self_) continue;
    const TensorSet* tensors = send.empty() ? nullptr : send[to];
    if (!messages.contains(tensors)) {
      CollectiveOffer offer{call};
      if (tensors != nullptr) {
        grants_.push_back(mesh_.agent().expose(text(exchange_name_, to), *tensors, writable));
        offer = {call, grants_.back().name(), tensors->layout().serialize()};
      }
      messages[tensors] = {RankMessageKind::kOffer, exchange_name_, encode(offer)};
    }
    kRankApi.send(mesh_.peer(members_[to]), messages[tensors]);
  }
}

std::vector<CollectiveOffer> Collective::collect_offers(const std::string& call) {
  std::vector<CollectiveOffer> offers(size(), {call});
  const auto bodies = mesh_.collect(members_, RankMessageKind::kOffer, exchange_name_);
  for (int from = 0; from < size(); ++from) {
    if (from != self_) offers[from] = decode<CollectiveOffer>(bodies.at(members_[from]));
    if (offers[from].call == offers[0].call) continue;
    mesh_.raise({Code::kMismatch,
                 printable(text("rank ", members_[0], " called ", offers[0].call, ", but rank ",
                                members_[from], " called ", offers[from].call))});
  }
  return offers;
}

void Collective::attribute_to(int other, const std::function<void()>& body, std::string_view way) {
  try {
    body();
  } catch (const Error& error) {
    mesh_.check_failure({}, exchange_name_);
    // A rank revokes its grant early only if it has failed, and its report may still be on the way.
    if (error.code() == Code::kRevoked || error.code() == Code::kNotFound) {
      mesh_.collect({members_[other]}, RankMessageKind::kFailure, exchange_name_);
    }
    Status::current().within(text(way, " rank ", members_[other])).check();
  }
}

void Collective::exchange(const std::string& call, const SendList& send, const Receive& receive,
                          const std::function<void()>& meanwhile) {
  send_offers(call, send);
  const std::vector<CollectiveOffer> offers = collect_offers(call);
  const bool asks_nccl = mesh_.started_nccl();
  std::vector<IncomingTensors> incoming;
  // Each rank starts with the rank after itself, so that they do not all read from one at once.
  for (int from = (self_ + 1) % size(); from != self_; from = (from + 1) % size()) {
    attribute_to(from, [&] {
      std::optional<Layout> offered;
      if (!offers[from].grant.empty()) offered = Layout::parse(offers[from].layout);
      const std::optional<TensorSet> into = receive(from, offered ? &*offered : nullptr);
      check_match(offered ? &*offered : nullptr, into ? &into->layout() : nullptr);
      if (!into || !offered) return;
      // Planning finds a mismatch now. One that was found later would abort the communicator.
      if (asks_nccl) plan_copy(*offered, into->layout());
      incoming.push_back({from, offers[from].grant, std::move(*offered), *into});
    });
  }
  const auto local_work = [&] {
    attribute_to(self_, [&] {
      const Layout* offered = send[self_] != nullptr ? &send[self_]->layout() : nullptr;
      const std::optional<TensorSet> into = receive(self_, offered);
      check_match(offered, into ? &into->layout() : nullptr);
      if (into && !is_same(*send[self_], *into)) send[self_]->copy_to(*into);
    });
    if (meanwhile) meanwhile();
  };
  if (asks_nccl) {
    local_work();
    if (exchange_on_nccl(send, incoming)) incoming.clear();
  }
  ScopedTransfers reads;
  for (const IncomingTensors& each : incoming) {
    reads.push_back(mesh_.peer(members_[each.from]).read(each.grant, each.into));
  }
  if (!asks_nccl) local_work();  // The local work overlaps the reads.
  for (size_t index = 0; index < reads.size(); ++index) {
    attribute_to(incoming[index].from, [&] { reads[index].wait(); });
  }
  finish_exchange();
}

std::map<int, std::string> Collective::swap_messages(RankMessageKind kind, std::string_view body) {
  mesh_.send_to_all(members_, {kind, exchange_name_, std::string(body)});
  return mesh_.collect(members_, kind, exchange_name_);
}

void Collective::finish_exchange() {
  swap_messages(RankMessageKind::kDone, "");
  grants_.clear();
}

void Collective::barrier(const std::string& call) {
  send_offers(call);
  collect_offers(call);
  finish_exchange();
}

void Collective::broadcast(const std::string& call, const TensorSet& tensors, int root) {
  SendList send(size(), self_ == root ? &tensors : nullptr);
  send[self_] = nullptr;
  exchange(call, send, [&](int from, const Layout* /*offered*/) {
    return from == root && self_ != root ? std::optional(tensors) : std::nullopt;
  });
}

}  // namespace towline
