#include <towline/common/text.hpp>
#include <towline/engine/pool/directory/etcd_reply.hpp>

namespace towline::pooling {
namespace {

/// Classifies an error by its text, as etcd's own clients do. gRPC's codes are too coarse for these
/// errors, and some differ between releases of etcd.
std::optional<EtcdOutcome> outcome_by_words(std::string_view why) {
  using enum EtcdOutcome;
  static constexpr std::pair<std::string_view, EtcdOutcome> kPhrases[] = {
      {"not supported for learner", kWrongMember}, {"proposal dropped", kUnavailable},
      {"context deadline exceeded", kUnavailable}, {"invalid auth token", kNeedsLogin},
      {"user name is empty", kNeedsLogin},         {"revision of auth store is old", kNeedsLogin},
      {"revision in header is old", kNeedsLogin},  {"authentication is not enabled", kLoginIsOff},
      {"authentication failed", kWrongPassword},   {"permission denied", kDenied},
      {"CommonName of client", kNamedCertificate},
  };
  for (const auto& [phrase, outcome] : kPhrases) {
    if (why.find(phrase) != std::string_view::npos) return outcome;
  }
  return std::nullopt;
}

EtcdOutcome outcome_by_grpc_code(const Json& code) {
  using enum EtcdOutcome;
  // These are CANCELLED, as by a member that is stopping, DEADLINE_EXCEEDED and UNAVAILABLE.
  if (code == 1 || code == 4 || code == 14) return kUnavailable;
  if (code == 5) return kNotFound;
  return code == 8 ? kExhausted : kOtherRefusal;
}

}  // namespace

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

EtcdReply EtcdReply::parse(std::string_view body) {
  Json answer = Json::parse(body, nullptr, false);
  if (answer.contains("header") || answer.contains("result")) {
    return {EtcdOutcome::kAnswer, {}, std::move(answer)};
  }
  // In a stream, the error is nested one level down.
  const Json& failure = field(answer, "error").is_object() ? answer["error"] : answer;
  if (std::string why = printable(string_field(failure, "message")); !why.empty()) {
    const Json& code = field(failure, failure.contains("code") ? "code" : "grpc_code");
    return {outcome_by_words(why).value_or(outcome_by_grpc_code(code)), std::move(why)};
  }
  // This refusal comes before the gateway, and is not JSON.
  if (outcome_by_words(body) == EtcdOutcome::kNamedCertificate)
    return {EtcdOutcome::kNamedCertificate, {}};
  return {EtcdOutcome::kWrongMember,
          "it is not the JSON gateway of etcd 3.4 or later (is --enable-grpc-gateway on?)"};
}

EtcdReply EtcdReply::parse_watch(std::string_view body) {
  const std::string_view first = body.substr(0, body.find('\n'));
  EtcdReply reply = parse(first);
  if (reply.outcome != EtcdOutcome::kAnswer) return reply;
  // A watch that is refused is begun and cancelled in one line.
  std::string why = printable(string_field(field(reply.answer, "result"), "cancel_reason"));
  if (!why.empty())
    return {outcome_by_words(why).value_or(EtcdOutcome::kOtherRefusal), std::move(why)};
  // The next line has events, or says why the watch has ended.
  const std::string_view rest = body.substr(std::min(first.size() + 1, body.size()));
  return rest.starts_with(R"({"error")") ? parse(rest.substr(0, rest.find('\n'))) : reply;
}

}  // namespace towline::pooling
