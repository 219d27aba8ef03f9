#include <openssl/evp.h>

#include <cmath>

#include <towline/common/error.hpp>
#include <towline/engine/pool/directory/etcd.hpp>
#include <towline/engine/pool/directory/etcd_cluster.hpp>

namespace towline::pooling {
namespace {

std::string to_base64(std::string_view bytes) {
  std::string coded((bytes.size() + 2) / 3 * 4, '\0');
  ::EVP_EncodeBlock(reinterpret_cast<unsigned char*>(coded.data()),
                    reinterpret_cast<const unsigned char*>(bytes.data()),
                    static_cast<int>(bytes.size()));
  return coded;
}

std::string from_base64(std::string_view coded) {
  std::string bytes(coded.size(), '\0');
  const int size = ::EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                     reinterpret_cast<const unsigned char*>(coded.data()),
                                     static_cast<int>(coded.size()));
  const int padding = (coded.ends_with('=') ? 1 : 0) + (coded.ends_with("==") ? 1 : 0);
  if (size < padding) throw FormatError("etcd sent a damaged key or value");
  bytes.resize(size - padding);
  return bytes;
}

class EtcdStore final : public KeyStore {
 public:
  EtcdStore(const EtcdAddress& address, const AgentOptions& options)
      : folder_(address.folder),
        cluster_(address, options),
        lease_seconds_(std::llround(std::ceil(to_seconds(options.peer_timeout)))) {}

  Snapshot read(const std::vector<PrefixRange>& ranges) override {
    Snapshot snapshot;
    for (size_t first = 0; first == 0 || first < ranges.size(); first += kMaxBatch) {
      Json reads = Json::array();
      for (size_t index = first; index < std::min(ranges.size(), first + kMaxBatch); ++index) {
        Json asked = span_of(ranges[index].prefix);
        if (ranges[index].which != WhichKeys::kAll) asked["limit"] = 1;
        if (ranges[index].which == WhichKeys::kLast) asked["sort_order"] = "DESCEND";
        if (ranges[index].since != 0) asked["min_mod_revision"] = ranges[index].since + 1;
        reads.push_back({{"request_range", std::move(asked)}});
      }
      const Json answer =
          cluster_.call("/v3/kv/txn", {{"success", std::move(reads)}}, "read the pool's keys");
      if (first == 0) snapshot.revision = number_field(field(answer, "header"), "revision");
      for (const Json& response : field(answer, "responses")) {
        std::vector<Item>& items = snapshot.ranges.emplace_back();
        for (const Json& pair : field(field(response, "response_range"), "kvs")) {
          items.push_back({from_base64(string_field(pair, "key")).erase(0, folder_.size()),
                           from_base64(string_field(pair, "value")),
                           number_field(pair, "mod_revision")});
        }
      }
    }
    if (snapshot.ranges.size() != ranges.size()) throw FormatError("etcd's answer is incomplete");
    return snapshot;
  }

  std::optional<Revision> write(const std::vector<KeyCondition>& guards,
                                const std::vector<KeyChange>& changes) override {
    Json compares = Json::array();
    for (const KeyCondition& guard : guards) {
      compares.push_back(
          {{"key", key_of(guard.key)}, {"target", "MOD"}, {"mod_revision", guard.revision}});
    }
    Json writes = Json::array();
    for (const KeyChange& change : changes) {
      Json asked = {{"key", key_of(change.key)}};
      if (change.value)
        asked.update({{"value", to_base64(*change.value)}, {"lease", decimal(change.lease)}});
      writes.push_back({{change.value ? "request_put" : "request_delete_range", std::move(asked)}});
    }
    const Json answer = cluster_.call(
        "/v3/kv/txn", {{"compare", std::move(compares)}, {"success", std::move(writes)}},
        describe(changes));
    if (field(answer, "succeeded") != true) return std::nullopt;
    return number_field(field(answer, "header"), "revision");
  }

  LeaseId begin_lease() override {
    const Json answer = cluster_.call("/v3/lease/grant", {{"TTL", lease_seconds_}}, "take a lease");
    return LeaseId{number_field(answer, "ID")};
  }

  bool renew_lease(LeaseId lease) override {
    const Json answer =
        cluster_.call("/v3/lease/keepalive", {{"ID", decimal(lease)}}, "renew a lease");
    return number_field(field(answer, "result"), "TTL") > 0;
  }

  void end_lease(LeaseId lease) override {
    cluster_.call("/v3/lease/revoke", {{"ID", decimal(lease)}}, "end a lease");
  }

  void await_change(const std::string& prefix, Revision seen, Duration timeout) override {
    Json asked = span_of(prefix);
    asked["start_revision"] = seen + 1;
    cluster_.watch({{"create_request", std::move(asked)}}, timeout);
  }

 private:
  static std::string decimal(LeaseId lease) { return std::to_string(static_cast<int64_t>(lease)); }
  std::string key_of(const std::string& key) const { return to_base64(folder_ + key); }

  /// Returns etcd's range for the keys under `prefix`. Towline chooses a prefix's last character,
  /// so incrementing it cannot overflow.
  Json span_of(const std::string& prefix) const {
    std::string end = folder_ + prefix;
    ++end.back();
    return {{"key", key_of(prefix)}, {"range_end", to_base64(end)}};
  }

  static std::string describe(const std::vector<KeyChange>& changes) {
    if (changes.empty()) return "write";
    return text("write ", quote(changes[0].key), changes.size() > 1 ? " and other keys" : "");
  }

  const std::string folder_;
  EtcdCluster cluster_;
  const int64_t lease_seconds_;
};

}  // namespace

std::unique_ptr<KeyStore> open_etcd(const EtcdAddress& address, const AgentOptions& options) {
  return std::make_unique<EtcdStore>(address, options);
}

}  // namespace towline::pooling
