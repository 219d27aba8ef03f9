#pragma once

#include <nlohmann/json.hpp>

#include <string>

// This file parses the replies of etcd's JSON gateway, for `EtcdMember`, `EtcdCluster` and the etcd
// store. It keeps no state, so any thread may call it.

namespace towline::pooling {

using Json = nlohmann::json;

/// These return a field of `object`, or null, "" or 0 if it is absent. The gateway leaves out
/// whatever is zero or empty, and spells 64-bit numbers as strings.
const Json& field(const Json& object, const char* name);
std::string string_field(const Json& object, const char* name);
int64_t number_field(const Json& object, const char* name);

enum class EtcdOutcome : uint8_t {
  kAnswer,
  /// This member cannot serve, though another may.
  kWrongMember,
  /// This member cannot serve now but may in a moment, for example after an election.
  kUnavailable,
  /// The token is missing, has expired, or is older than a change of the roles.
  kNeedsLogin,
  kLoginIsOff,
  kWrongPassword,
  /// The client's certificate has a common name, which the gateway refuses once login is on.
  kNamedCertificate,
  kDenied,
  kNotFound,
  kExhausted,
  kOtherRefusal,
};

/// What etcd's JSON gateway answered, sorted by what a client can do about it.
struct EtcdReply {
  static EtcdReply parse(std::string_view body);
  /// Parses the lines that a watch has sent so far. The last line may be incomplete.
  static EtcdReply parse_watch(std::string_view body);

  EtcdOutcome outcome = EtcdOutcome::kAnswer;
  /// The reason for a failure, in printable characters. It is empty for an answer.
  std::string why;
  Json answer = {};
};

}  // namespace towline::pooling
