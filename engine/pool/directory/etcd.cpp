#include <nlohmann/json.hpp>
#include <openssl/evp.h>

#include <atomic>
#include <cmath>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/engine/pool/directory/etcd.hpp>
#include <towline/engine/pool/directory/http.hpp>

namespace towline::pooling {
namespace {

using Json = nlohmann::json;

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

/// The gateway leaves out whatever is zero or empty, and spells 64-bit numbers as strings.
const Json& field(const Json& object, const char* name) {
  static const Json kAbsent;
  const auto found = object.find(name);
  return found == object.end() ? kAbsent : *found;
}

std::string string_field(const Json& object, const char* name) {
  const Json& value = field(object, name);
  return value.is_string() ? value.get<std::string>() : "";
}

int64_t number_field(const Json& object, const char* name) {
  return std::strtoll(string_field(object, name).c_str(), nullptr, 10);
}

class Etcd final : public KeyStore {
 public:
  Etcd(EtcdAddress address, const AgentOptions& options)
      : address_(std::move(address)),
        // A member that has frozen must be passed over in good time for a lease to be renewed.
        patience_(address_.members.size() == 1
                      ? options.connect_timeout
                      : std::min(options.connect_timeout, options.peer_timeout / 4)),
        longest_watch_(options.connect_timeout),
        lease_seconds_(std::llround(std::ceil(to_seconds(options.peer_timeout)))) {}

  Snapshot read(const std::vector<Range>& ranges) override {
    Snapshot snapshot;
    for (size_t first = 0; first == 0 || first < ranges.size(); first += kMaxBatch) {
      Json reads = Json::array();
      for (size_t index = first; index < std::min(ranges.size(), first + kMaxBatch); ++index) {
        Json asked = span_of(ranges[index].prefix);
        if (ranges[index].pick != Range::Pick::kAll) asked["limit"] = 1;
        if (ranges[index].pick == Range::Pick::kLast) asked["sort_order"] = "DESCEND";
        if (ranges[index].since != 0) asked["min_mod_revision"] = ranges[index].since + 1;
        reads.push_back({{"request_range", std::move(asked)}});
      }
      const Json answer = call("/v3/kv/txn", {{"success", std::move(reads)}});
      if (first == 0) snapshot.revision = number_field(field(answer, "header"), "revision");
      for (const Json& response : field(answer, "responses")) {
        std::vector<Item>& items = snapshot.ranges.emplace_back();
        for (const Json& pair : field(field(response, "response_range"), "kvs")) {
          items.push_back({from_base64(string_field(pair, "key")).erase(0, address_.folder.size()),
                           from_base64(string_field(pair, "value")),
                           number_field(pair, "mod_revision")});
        }
      }
    }
    if (snapshot.ranges.size() != ranges.size()) throw FormatError("etcd's answer is incomplete");
    return snapshot;
  }

  std::optional<Revision> write(const std::vector<Guard>& guards,
                                const std::vector<Change>& changes) override {
    Json compares = Json::array();
    for (const Guard& guard : guards) {
      compares.push_back(
          {{"key", key_of(guard.key)}, {"target", "MOD"}, {"mod_revision", guard.revision}});
    }
    Json writes = Json::array();
    for (const Change& change : changes) {
      Json asked = {{"key", key_of(change.key)}};
      if (change.value)
        asked.update({{"value", to_base64(*change.value)}, {"lease", spell(change.lease)}});
      writes.push_back({{change.value ? "request_put" : "request_delete_range", std::move(asked)}});
    }
    const Json answer =
        call("/v3/kv/txn", {{"compare", std::move(compares)}, {"success", std::move(writes)}});
    if (field(answer, "succeeded") != true) return std::nullopt;
    return number_field(field(answer, "header"), "revision");
  }

  LeaseId begin_lease() override {
    return LeaseId{number_field(call("/v3/lease/grant", {{"TTL", lease_seconds_}}), "ID")};
  }

  bool renew_lease(LeaseId lease) override {
    return number_field(field(call("/v3/lease/keepalive", {{"ID", spell(lease)}}), "result"),
                        "TTL") > 0;
  }

  void end_lease(LeaseId lease) override { call("/v3/lease/revoke", {{"ID", spell(lease)}}); }

  void await_change(const std::string& prefix, Revision seen, Duration timeout) override {
    Json asked = span_of(prefix);
    asked["start_revision"] = seen + 1;
    // A line says that the watch has begun. The next has its events, or says why it has ended.
    const auto is_first_line = [](std::string_view body) {
      return std::ranges::count(body, '\n') < 2;
    };
    try {
      // Not for long, since a member that has frozen looks like one with no news.
      post_json(address_.members[preferred_], "/v3/watch",
                Json{{"create_request", std::move(asked)}}.dump(),
                std::min(timeout, longest_watch_), is_first_line);
    } catch (const TimeoutError&) {
      return;
    }
  }

 private:
  static std::string spell(LeaseId lease) { return std::to_string(static_cast<int64_t>(lease)); }
  std::string key_of(const std::string& key) const { return to_base64(address_.folder + key); }

  /// A prefix ends in a character of ours, which has a successor.
  Json span_of(const std::string& prefix) const {
    std::string end = address_.folder + prefix;
    ++end.back();
    return {{"key", key_of(prefix)}, {"range_end", to_base64(end)}};
  }

  Json call(std::string_view path, const Json& request) {
    const size_t first = preferred_;
    for (size_t tried = 1;; ++tried) {
      const size_t member = (first + tried - 1) % address_.members.size();
      try {
        Json answer = call(address_.members[member], path, request);
        preferred_ = member;
        return answer;
      } catch (const ConnectionError&) {
        if (tried == address_.members.size()) throw;
      }
    }
  }

  Json call(const Address& member, std::string_view path, const Json& request) const {
    const auto unreachable = [&](std::string_view why) {
      return ConnectionError("cannot reach etcd at ", member.str(), ": ", why);
    };
    std::string body;
    try {
      post_json(member, path, request.dump(), patience_, [&](std::string_view so_far) {
        body += so_far.substr(body.size());
        return true;
      });
    } catch (const Error& error) {
      if (error.code() == Code::kCancelled) throw;
      throw unreachable(error.what());
    }
    Json answer = Json::parse(body, nullptr, false);
    if (answer.contains("header") || answer.contains("result")) return answer;
    // The codes are gRPC's. A stream's error is one level down.
    const Json& failure = field(answer, "error").is_object() ? answer["error"] : answer;
    const Json& code = field(failure, failure.contains("code") ? "code" : "grpc_code");
    const std::string why = printable(string_field(failure, "message"));
    if (why.empty()) throw unreachable("it is not the JSON gateway of etcd 3.4 or later");
    if (code == 4 || code == 14) throw unreachable(why);
    if (code == 5) throw NotFoundError("etcd at ", member.str(), ": ", why);
    if (code == 8) throw ResourceError("etcd at ", member.str(), ": ", why);
    throw AccessError("etcd at ", member.str(), " refused: ", why);
  }

  const EtcdAddress address_;
  const Duration patience_;
  const Duration longest_watch_;
  const int64_t lease_seconds_;
  /// The member that answered last.
  std::atomic<size_t> preferred_ = 0;
};

}  // namespace

EtcdAddress EtcdAddress::parse(std::string_view spelled) {
  constexpr uint16_t kPort = 2379;
  const std::string_view rest = spelled.substr(kScheme.size());
  const std::string_view members = rest.substr(0, rest.find('/'));
  std::string_view folder = rest.substr(members.size());
  while (folder.ends_with('/')) folder.remove_suffix(1);
  // The colon keeps one pool's keys apart from those of a pool in a folder below.
  EtcdAddress address{{}, text("/towline", folder, ":/")};
  for (const std::string& member : split_list(members))
    address.members.push_back(Address::parse(member, kPort));
  if (address.members.empty()) {
    throw InvalidArgumentError(quote(spelled), " names no host (write etcd://HOST:PORT)");
  }
  return address;
}

std::unique_ptr<KeyStore> open_etcd(EtcdAddress address, const AgentOptions& options) {
  return std::make_unique<Etcd>(std::move(address), options);
}

}  // namespace towline::pooling
