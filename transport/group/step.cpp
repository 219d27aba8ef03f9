#include <towline/common/codec.hpp>
#include <towline/common/log.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/transport/group/on_nccl.hpp>

namespace towline {
namespace {

// What a rank says of NCCL in a kReady letter.
constexpr std::string_view kCan = "can";
constexpr std::string_view kCannot = "cannot";
constexpr std::string_view kAborted = "aborted";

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

bool is_same(const TensorSet& first, const TensorSet& second) {
  return &first.layout() == &second.layout() &&
         first.memory().spans().data() == second.memory().spans().data();
}

}  // namespace

void Step::take(Mesh& mesh, const std::vector<int>& members,
                const std::function<void(Step&)>& body) {
  Step step(mesh, members);
  try {
    body(step);
  } catch (...) {
    const Status failure = Status::current();
    const bool own = failure.code() == Code::kMismatch || failure.code() == Code::kConnection;
    mesh.report(members, step.name_, failure, own ? failure.code() : Code::kRank);
    // After an offer others may have launched, unless one found a mismatch in place of offering.
    if (step.used_nccl_ || (step.offered_nccl_ && failure.code() != Code::kMismatch)) {
      step.drop_nccl(failure.message());
    }
    throw;
  }
}

void Step::post_offers(const std::string& call, const std::vector<const TensorSet*>& send,
                       bool writable) {
  part_ = text(name_, ++trades_, '/');
  std::map<const TensorSet*, Offer> made{{nullptr, {call, "", ""}}};
  for (size_t to = 0; to < members_.size(); ++to) {
    if (members_[to] == mesh_.rank()) continue;
    if (!made.contains(send[to])) {
      grants_.push_back(mesh_.agent().expose(text(part_, to), *send[to], writable));
      made[send[to]] = {call, grants_.back().name(), send[to]->layout().serialize()};
    }
    const Offer& offer = made[send[to]];
    std::string body =
        Encoder().put_string(call).put_string(offer.grant).put_string(offer.layout).take();
    mesh_.post(members_[to], {Letter::Kind::kOffer, part_, std::move(body)});
  }
}

std::vector<Step::Offer> Step::collect_offers(const std::string& call) {
  std::vector<Offer> offers(members_.size(), {call, "", ""});
  const auto bodies = mesh_.collect(members_, Letter::Kind::kOffer, part_);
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

void Step::concerning(int other, const std::function<void()>& body, std::string_view way) {
  try {
    body();
  } catch (const Error& error) {
    mesh_.check_failure(part_);
    // An offer is only withdrawn by a rank that has failed, whose letter may still be on its way.
    if (error.code() == Code::kRevoked || error.code() == Code::kNotFound) {
      mesh_.collect({members_[other]}, Letter::Kind::kFailure, part_);
    }
    Status::current().within(text(way, " rank ", members_[other])).check();
  }
}

void Step::read_all(std::span<const Arrival> arrivals, const std::function<void()>& meanwhile) {
  std::vector<Transfer> reads;
  try {
    for (const Arrival& each : arrivals) {
      reads.push_back(mesh_.peer(members_[each.from]).read(each.grant, each.into));
    }
    meanwhile();
    for (size_t index = 0; index < reads.size(); ++index) {
      concerning(arrivals[index].from, [&] { reads[index].wait(); });
    }
  } catch (...) {
    for (const Transfer& read : reads) read.cancel();
    throw;
  }
}

void Step::receive_all(const std::vector<Offer>& offers, const std::vector<const TensorSet*>& send,
                       const Receive& receive, const std::function<void()>& meanwhile) {
  const int size = static_cast<int>(members_.size());
  const bool asks_nccl = mesh_.started_nccl();
  std::vector<Arrival> arrivals;
  // Each rank starts at its neighbour, and copies its own part while the others' are under way.
  for (int from = (self_ + 1) % size; from != self_; from = (from + 1) % size) {
    concerning(from, [&] {
      std::optional<Layout> offered;
      if (!offers[from].grant.empty()) offered = Layout::parse(offers[from].layout);
      const std::optional<TensorSet> into = receive(from, offered ? &*offered : nullptr);
      check_match(offered ? &*offered : nullptr, into ? &into->layout() : nullptr);
      if (!into || !offered) return;
      if (asks_nccl) plan_copy(*offered, into->layout());  // Now, a mismatch costs no communicator.
      arrivals.push_back({from, offers[from].grant, std::move(*offered), *into});
    });
  }
  const auto own_work = [&] {
    concerning(self_, [&] {
      const Layout* offered = send[self_] != nullptr ? &send[self_]->layout() : nullptr;
      const std::optional<TensorSet> into = receive(self_, offered);
      check_match(offered, into ? &into->layout() : nullptr);
      if (into && !is_same(*send[self_], *into)) send[self_]->copy_to(*into);
    });
    if (meanwhile) meanwhile();
  };
  if (!asks_nccl) {
    read_all(arrivals, own_work);
    return;
  }
  own_work();
  if (!trade_on_nccl(*this, send, arrivals)) read_all(arrivals, [] {});
}

std::map<int, std::string> Step::swap_letters(Letter::Kind kind, const std::string& body) {
  for (const int member : members_) {
    if (member != mesh_.rank()) mesh_.post(member, {kind, part_, body});
  }
  return mesh_.collect(members_, kind, part_);
}

void Step::finish_part() {
  swap_letters(Letter::Kind::kDone, "");
  grants_.clear();
}

void Step::trade(const std::string& call, const std::vector<const TensorSet*>& send,
                 const Receive& receive, const std::function<void()>& meanwhile) {
  post_offers(call, send);
  receive_all(collect_offers(call), send, receive, meanwhile);
  finish_part();
}

void Step::meet(const std::string& call) {
  post_offers(call, std::vector<const TensorSet*>(members_.size()));
  collect_offers(call);
  finish_part();
}

std::shared_ptr<nccl::Communicator> Step::agree_on_nccl(const Fits& fits) {
  std::shared_ptr<nccl::Communicator> communicator = mesh_.nccl();
  const std::string_view mine = !communicator                  ? kAborted
                                : fits(communicator->device()) ? kCan
                                                               : kCannot;
  offered_nccl_ = mine == kCan;
  bool agreed = offered_nccl_;
  for (const auto& [rank, said] : swap_letters(Letter::Kind::kReady, std::string(mine))) {
    if (said == kAborted) drop_nccl(text("rank ", rank, " aborted it"));
    agreed &= said == kCan;
  }
  offered_nccl_ = false;
  used_nccl_ |= agreed;
  return agreed ? communicator : nullptr;
}

void Step::drop_nccl(std::string_view why) {
  if (!mesh_.nccl()) return;
  mesh_.set_nccl(nullptr, text("no NCCL (aborted after: ", why, ")"));
  warn(text("rank ", mesh_.rank(), " goes on with ", mesh_.nccl_route()));
}

std::shared_ptr<nccl::Communicator> Step::start_part_on_nccl(const std::string& call,
                                                             const Fits& fits) {
  post_offers(call, std::vector<const TensorSet*>(members_.size()));
  collect_offers(call);
  return agree_on_nccl(fits);
}

nccl::Communicator::Watch Step::watch() {
  return [this, start = Clock::now()] {
    mesh_.check_trouble(members_, name_);
    if (Clock::now() - start < mesh_.timeout()) return;
    throw TimeoutError("NCCL did not finish within ", format_duration(mesh_.timeout()));
  };
}

}  // namespace towline
