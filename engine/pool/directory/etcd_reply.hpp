#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace towline::pooling {

using Json = nlohmann::json;

/// The gateway leaves out whatever is zero or empty, and spells 64-bit numbers as strings.
const Json& field(const Json& object, const char* name);
std::string string_field(const Json& object, const char* name);
int64_t number_field(const Json& object, const char* name);

enum class EtcdOutcome : uint8_t {
  kAnswer,
  /// This member cannot serve, though another may.
  kWrongMember,
  /// The same, but it may serve in a moment, as after an election.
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
  /// For the lines of a watch so far, of which the last may be incomplete.
  static EtcdReply parse_watch(std::string_view body);

  EtcdOutcome outcome = EtcdOutcome::kAnswer;
  /// Printable. It is empty for an answer.
  std::string why;
  Json answer = {};
};

}  // namespace towline::pooling
