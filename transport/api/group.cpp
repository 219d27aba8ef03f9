#include <algorithm>
#include <numeric>
#include <set>

#include <towline/storage/layout/packing.hpp>
#include <towline/transport/group/collective.hpp>
#include <towline/transport/group/exchange_queue.hpp>

namespace towline {
namespace {

using SendList = Collective::SendList;

void check_rank(int rank, int size) {
  if (rank < 0 || rank >= size) {
    throw InvalidArgumentError("a group of ", size, " has no rank ", rank);
  }
}

std::vector<int> all_ranks(int rank, int size) {
  check_rank(rank, size);
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::optional<TensorSet> receive_nothing(int /*from*/, const Layout* /*offered*/) {
  return std::nullopt;
}

/// Receives from every rank into `into`, which if it is empty gets new arenas where `mine` is.
Collective::Receive receive_from_all(std::vector<TensorSet>& into, int size,
                                     const TensorSet& mine) {
  const bool given = !into.empty();
  if (given && std::ssize(into) != size) {
    throw InvalidArgumentError("`into` has ", into.size(), " entries for ", size, " ranks");
  }
  for (const TensorSet& place : into) place.memory().note_write();
  into.resize(size);
  return [&into, given, where = Location::scratch(mine.memory().sole_device())](
             int from, const Layout* offered) {
    if (!given && offered != nullptr) {
      into[from] = TensorSet::allocate(pack_layout(*offered), where);
    }
    return into[from];
  };
}

}  // namespace

Group::Group(Rendezvous& rendezvous, int rank, int size, const GroupOptions& options)
    : members_(all_ranks(rank, size)), rank_(rank) {
  mesh_ = std::make_shared<Mesh>(rendezvous, rank, size, options);
  if (options.nccl == nullptr) return;
  Collective::run(*mesh_, members_, [&](Collective& step) { step.start_nccl(*options.nccl); });
}

Group::Group(std::shared_ptr<Mesh> mesh, std::vector<int> members)
    : mesh_(std::move(mesh)),
      members_(std::move(members)),
      rank_(static_cast<int>(std::ranges::find(members_, mesh_->rank()) - members_.begin())) {}

std::string Group::route(int rank) const {
  check_rank(rank, size());
  const std::string nccl = mesh_->nccl_route();
  return text(rank == rank_ ? "this process" : mesh_->peer(members_[rank]).route(),
              nccl.empty() ? "" : "; ", nccl);
}

std::optional<Group> Group::subgroup(const std::vector<int>& ranks) const {
  std::vector<int> members;
  std::set<int> seen;
  for (const int rank : ranks) {
    check_rank(rank, size());
    if (!seen.insert(rank).second) throw InvalidArgumentError("rank ", rank, " is listed twice");
    members.push_back(members_[rank]);
  }
  if (!seen.contains(rank_)) return std::nullopt;
  return Group(mesh_, std::move(members));
}

void Group::barrier() const { agree("barrier"); }

void Group::agree(const std::string& call) const {
  Collective::run(*mesh_, members_, [&](Collective& step) { step.barrier(call); });
}

void Group::broadcast(const TensorSet& tensors, int root) const {
  Collective::run(*mesh_, members_, [&](Collective& step) {
    check_rank(root, size());
    if (rank_ != root) tensors.memory().note_write();
    step.broadcast(text("broadcast from ", root), tensors, root);
  });
}

std::vector<TensorSet> Group::gather(const TensorSet& mine, int root,
                                     std::vector<TensorSet> into) const {
  Collective::run(*mesh_, members_, [&](Collective& step) {
    check_rank(root, size());
    SendList send(size());
    send[root] = &mine;
    if (rank_ != root) into.clear();
    step.exchange(text("gather to ", root), send,
                  rank_ == root ? receive_from_all(into, size(), mine) : receive_nothing);
  });
  return into;
}

std::vector<TensorSet> Group::all_gather(const TensorSet& mine, std::vector<TensorSet> into) const {
  Collective::run(*mesh_, members_, [&](Collective& step) {
    step.exchange("all_gather", SendList(size(), &mine), receive_from_all(into, size(), mine));
  });
  return into;
}

void Group::gather_as_made(int root, const std::function<std::optional<TensorSet>()>& make,
                           const std::function<TensorSet()>& places) const {
  Collective::run(*mesh_, members_, [&](Collective& step) {
    check_rank(root, size());
    const std::string call = text("gather_as_made to ", root);
    rank_ == root ? step.receive_pieces(call, make, places) : step.send_pieces(call, root, make);
  });
}

void Group::all_reduce(const TensorSet& tensors, Reduction reduction) const {
  tensors.memory().note_write();
  Collective::run(*mesh_, members_, [&](Collective& step) { step.all_reduce(tensors, reduction); });
}

void Group::exchange(const std::map<int, TensorSet>& send, const std::map<int, TensorSet>& receive,
                     const std::function<void()>& meanwhile) const {
  SendList offers(size());
  const auto prepare = [&] {
    for (const auto& [from, tensors] : receive) {
      check_rank(from, size());
      tensors.memory().note_write();
    }
    for (const auto& [to, tensors] : send) {
      check_rank(to, size());
      offers[to] = &tensors;
    }
  };
  if (ExchangeQueue* queue = mesh_->exchange_queue) {
    prepare();
    queue->add(members_, send, receive);
    if (meanwhile) meanwhile();
    return;
  }
  Collective::run(*mesh_, members_, [&](Collective& step) {
    prepare();
    const auto place_for = [&](int from, const Layout* /*offered*/) {
      return receive.contains(from) ? std::optional(receive.at(from)) : std::nullopt;
    };
    step.exchange("exchange", offers, place_for, meanwhile);
  });
}

void Group::run_queued(const Device* device, const std::function<void()>& body) const {
  bool has_run = false;
  if (mesh_->started_nccl() && mesh_->exchange_queue == nullptr && size() > 1) {
    Collective::run(*mesh_, members_,
                    [&](Collective& step) { has_run = step.run_queued(device, body); });
  }
  if (!has_run) body();
}

Window Group::share(TensorSet mine) const {
  std::optional<Grant> grant;
  Collective::run(*mesh_, members_, [&](Collective& step) {
    grant = mesh_->agent().expose(text(step.name(), "window"), std::move(mine));
    step.barrier("share");
  });
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the step has made it, or thrown.
  return {mesh_, members_, std::move(*grant)};
}

std::shared_ptr<void> Group::reserve_for(std::thread::id thread) const {
  mesh_->reserve_for(thread);
  return {nullptr, [mesh = mesh_](void* /*nothing*/) { mesh->reserve_for({}); }};
}

void Group::refuse(const Status& why) const {
  mesh_->report_failure(members_, mesh_->next_step(members_), why, Code::kRank);
}

void Group::run(const std::function<void()>& body) const {
  enter_round();
  try {
    body();
  } catch (...) {
    leave_round(Status::current());
    throw;
  }
  leave_round({});
}

void Group::enter_round() const { mesh_->enter_round(members_); }

void Group::leave_round(const Status& outcome) const {
  mesh_->check_in_round(members_);
  if (!outcome.ok()) {
    mesh_->report_failure(members_, mesh_->leave_round(), outcome, Code::kRank);
    return;
  }
  try {
    Collective::run(*mesh_, members_, [&](Collective& step) { step.barrier("the round's end"); });
  } catch (const std::exception&) {
    leave_round(Status::current());
    throw;
  }
  mesh_->leave_round();
}

void Group::close() const { mesh_->close(); }

}  // namespace towline
