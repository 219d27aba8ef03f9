#include <towline/engine/base/periodic_task.hpp>
#include <towline/engine/pool/directory/keys.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>
#include <towline/engine/pool/protocol/requests.hpp>

namespace towline::pooling {
namespace {

using Revision = KeyStore::Revision;
using LeaseId = KeyStore::LeaseId;

/// Append only.
enum class TableVerb : uint8_t {
  kRead,        ///< Ranges -> revision, and for each range a count and its items.
  kWrite,       ///< A count and that many guards, then changes -> revision, or 0.
  kBeginLease,  ///< -> lease.
  kEndLease,    ///< Lease.
  kWatch,       ///< Prefix, revision. Answered after a change.
};

bool is_for_readers(const KeyStore::Change& change) {
  return (change.key.starts_with(keys::kPins) || change.key.starts_with(keys::kReaders)) &&
         (!change.value || change.lease != LeaseId::kNone);
}

class TableService final : public Service {
 public:
  TableService(KeyTable& table, bool for_reader) : table_(table), for_reader_(for_reader) {}
  TableService(const TableService&) = delete;
  TableService& operator=(const TableService&) = delete;
  ~TableService() override {
    for (const LeaseId lease : leases_) table_.end_lease(lease);
  }

  std::optional<Event> defer(std::string_view request) override {
    Decoder in = past_version(request);
    if (in.get<TableVerb>() != TableVerb::kWatch) return std::nullopt;
    const std::string prefix(in.get_string());
    return table_.watch(prefix, in.get<Revision>());
  }

  std::string answer(std::string_view request) override {
    Decoder in = past_version(request);
    switch (in.get<TableVerb>()) {
      case TableVerb::kRead:
        return read(in);
      case TableVerb::kWrite:
        return write(in);
      case TableVerb::kBeginLease:
        return Encoder().put(*leases_.insert(table_.begin_lease()).first).take();
      case TableVerb::kEndLease:
        if (const auto lease = leases_.extract(in.get<LeaseId>())) table_.end_lease(lease.value());
        return {};
      case TableVerb::kWatch:
        return {};
    }
    throw FormatError("the directory does not know this request");
  }

 private:
  std::string read(Decoder& in) {
    std::vector<KeyStore::Range> ranges;
    while (!in.empty())
      ranges.push_back(
          {std::string(in.get_string()), in.get<KeyStore::Range::Pick>(), in.get<Revision>()});
    const KeyStore::Snapshot snapshot = table_.read(ranges);
    Encoder out;
    out.put(snapshot.revision);
    for (const auto& items : snapshot.ranges) {
      out.put<uint64_t>(items.size());
      for (const auto& item : items)
        out.put_string(item.key).put_string(item.value).put(item.revision);
    }
    return out.take();
  }

  std::string write(Decoder& in) {
    std::vector<KeyStore::Guard> guards;
    for (auto left = in.get<uint64_t>(); left > 0; --left) {
      guards.push_back({std::string(in.get_string()), in.get<Revision>()});
    }
    std::vector<KeyStore::Change> changes;
    while (!in.empty()) {
      KeyStore::Change& change = changes.emplace_back();
      change.key = in.get_string();
      change.lease = in.get<LeaseId>();
      if (in.get<uint8_t>() != 0) change.value = in.get_string();
      if (for_reader_ && !is_for_readers(change)) refuse_reader("change the pool's directory");
    }
    return Encoder().put(table_.write(guards, changes).value_or(0)).take();
  }

  KeyTable& table_;
  const bool for_reader_;
  std::set<LeaseId> leases_;
};

class RemoteTable final : public KeyStore {
 public:
  explicit RemoteTable(PeerCache& roster) : peers_(roster) {}

  Snapshot read(const std::vector<Range>& ranges) override {
    Encoder out = request(TableVerb::kRead);
    for (const Range& range : ranges) out.put_string(range.prefix).put(range.pick).put(range.since);
    const std::string answer = home().call(kTableService, out.take());
    Decoder in(answer);
    Snapshot snapshot{in.get<Revision>(), std::vector<std::vector<Item>>(ranges.size())};
    for (std::vector<Item>& items : snapshot.ranges) {
      for (auto left = in.get<uint64_t>(); left > 0; --left) {
        items.push_back(
            {std::string(in.get_string()), std::string(in.get_string()), in.get<Revision>()});
      }
    }
    return snapshot;
  }

  std::optional<Revision> write(const std::vector<Guard>& guards,
                                const std::vector<Change>& changes) override {
    Encoder out = request(TableVerb::kWrite);
    out.put<uint64_t>(guards.size());
    for (const Guard& guard : guards) out.put_string(guard.key).put(guard.revision);
    for (const Change& change : changes) {
      out.put_string(change.key).put(change.lease).put<uint8_t>(change.value ? 1 : 0);
      if (change.value) out.put_string(*change.value);
    }
    const auto revision = Decoder(home().call(kTableService, out.take())).get<Revision>();
    return revision == 0 ? std::nullopt : std::optional(revision);
  }

  LeaseId begin_lease() override {
    Peer peer = home();
    const auto lease =
        Decoder(peer.call(kTableService, request(TableVerb::kBeginLease).take())).get<LeaseId>();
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
    // It ends with the connection anyway, so a frozen node need not hold up a close.
    wait_at_most(ended.mapped().ask(kTableService, request(TableVerb::kEndLease).put(lease).take()),
                 std::chrono::seconds(1));
  }

  void await_change(const std::string& prefix, Revision seen, Duration timeout) override {
    const Peer peer = home();
    std::unique_lock lock(mutex_);
    // One that an earlier wait left still serves, so a caller that polls does not pile them up.
    std::erase_if(watches_, [](const auto& watch) { return watch.second.second.done(); });
    auto found = watches_.find(prefix);
    if (found == watches_.end() || found->second.first > seen) {
      const Event changed =
          peer.ask(kTableService, request(TableVerb::kWatch).put_string(prefix).put(seen).take());
      found = watches_.insert_or_assign(prefix, std::pair(seen, changed)).first;
    }
    const Event changed = found->second.second;
    lock.unlock();
    wait_at_most(changed, timeout);
  }

 private:
  static Encoder request(TableVerb verb) { return std::move(versioned().put(verb)); }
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

std::unique_ptr<KeyStore> open_remote_table(PeerCache& roster) {
  return std::make_unique<RemoteTable>(roster);
}

}  // namespace towline::pooling
