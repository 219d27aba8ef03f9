#include <algorithm>

#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/directory/keys.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/transport/rpc/typed_service.hpp>

namespace towline::pooling {
namespace {

using LeaseId = KeyStore::LeaseId;

constexpr TableApi kTable(kTableService);

bool is_for_readers(const KeyStore::KeyChange& change) {
  return (change.key.starts_with(keys::kPins) || change.key.starts_with(keys::kReaders)) &&
         (!change.value || change.lease != LeaseId::kNone);
}

class TableService final : public rpc::TypedService<TableService, TableApi> {
 public:
  TableService(KeyTable& table, bool for_reader) : table_(table), for_reader_(for_reader) {}
  TableService(const TableService&) = delete;
  TableService& operator=(const TableService&) = delete;
  ~TableService() override {
    for (const LeaseId lease : leases_) table_.end_lease(lease);
  }

  KeyStore::Snapshot handle(const ReadKeys& request) { return table_.read(request.ranges); }

  KeyStore::Revision handle(const WriteKeys& request) {
    if (for_reader_ && !std::ranges::all_of(request.changes, is_for_readers)) {
      refuse_reader("change the pool's directory");
    }
    return table_.write(request.guards, request.changes).value_or(0);
  }

  LeaseId handle(BeginKeyLease /*request*/) { return *leases_.insert(table_.begin_lease()).first; }

  void handle(EndKeyLease request) {
    if (leases_.erase(request.lease) != 0) table_.end_lease(request.lease);
  }

  Event start(const WatchKeys& request) { return table_.watch(request.prefix, request.seen); }

 private:
  KeyTable& table_;
  const bool for_reader_;
  std::set<LeaseId> leases_;
};

class RemoteTable final : public KeyStore {
 public:
  explicit RemoteTable(PeerCache& peers) : peers_(peers) {}

  Snapshot read(const std::vector<PrefixRange>& ranges) override {
    Snapshot snapshot = kTable.call(home(), ReadKeys{ranges});
    if (snapshot.ranges.size() < ranges.size()) throw FormatError("the message ends early");
    return snapshot;
  }

  std::optional<Revision> write(const std::vector<KeyCondition>& guards,
                                const std::vector<KeyChange>& changes) override {
    const Revision revision = kTable.call(home(), WriteKeys{guards, changes});
    return revision == 0 ? std::nullopt : std::optional(revision);
  }

  LeaseId begin_lease() override {
    Peer peer = home();
    const LeaseId lease = kTable.call(peer, BeginKeyLease());
    const std::scoped_lock lock(mutex_);
    std::erase_if(leases_, [](const auto& held) { return !held.second.connected(); });
    leases_.emplace(lease, std::move(peer));
    return lease;
  }

  bool renew_lease(LeaseId lease) override {
    const std::scoped_lock lock(mutex_);
    const auto found = leases_.find(lease);
    return found != leases_.end() && found->second.connected();
  }

  void end_lease(LeaseId lease) override {
    std::unique_lock lock(mutex_);
    const auto ended = leases_.extract(lease);
    lock.unlock();
    if (!ended) return;
    // The lease ends with the connection anyway, so a frozen node need not hold up a close.
    wait_at_most(kTable.ask(ended.mapped(), EndKeyLease{lease}).answered(),
                 std::chrono::seconds(1));
  }

  void await_change(const std::string& prefix, Revision seen, Duration timeout) override {
    const Peer peer = home();
    std::unique_lock lock(mutex_);
    // A watch that an earlier wait left open is reused, so a caller that polls does not pile them
    // up.
    std::erase_if(watches_, [](const auto& watch) { return watch.second.second.done(); });
    auto found = watches_.find(prefix);
    if (found == watches_.end() || found->second.first > seen) {
      const Event changed = kTable.ask(peer, WatchKeys{prefix, seen}).answered();
      found = watches_.insert_or_assign(prefix, std::pair(seen, changed)).first;
    }
    const Event changed = found->second.second;
    lock.unlock();
    wait_at_most(changed, timeout);
  }

 private:
  Peer home() { return peers_.connect({}); }

  PeerCache& peers_;
  std::mutex mutex_;
  std::map<LeaseId, Peer> leases_;
  std::map<std::string, std::pair<Revision, Event>> watches_;
};

}  // namespace

std::unique_ptr<Service> make_table_service(KeyTable& table, bool for_reader) {
  return std::make_unique<TableService>(table, for_reader);
}

std::unique_ptr<KeyStore> open_remote_table(PeerCache& peers) {
  return std::make_unique<RemoteTable>(peers);
}

}  // namespace towline::pooling
