#include <towline/common/error.hpp>
#include <towline/common/file.hpp>
#include <towline/engine/pool/directory/etcd_member.hpp>

namespace towline::pooling {
namespace {

std::string password_of(const EtcdLogin& login) try {
  const InputFile file(login.password_file);
  if (file.size() > 4 * kKiB) throw FormatError(quote(login.password_file), " is too large");
  std::string password = file.read(0, file.size());
  while (password.ends_with('\n') || password.ends_with('\r')) password.pop_back();
  if (password.empty()) throw FormatError(quote(login.password_file), " is empty");
  return password;
} catch (const Error& error) {
  throw InvalidArgumentError("etcd's `password_file`: ", error.what());
}

std::string login_request(const EtcdLogin& login) {
  // The library's error for a string that is not UTF-8 would quote a byte of the password.
  return Json{{"name", login.user}, {"password", password_of(login)}}.dump(
      -1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

EtcdMember::EtcdMember(Address address, std::optional<TlsFiles> tls, EtcdLogin login)
    : http_(std::move(address), std::move(tls)), login_(std::move(login)) {}

EtcdReply EtcdMember::ask(const HttpRequest& request) {
  if (login_.user.empty()) return post(request, "");
  using enum EtcdOutcome;
  // A change of the roles can make even a new token stale.
  constexpr int kMostLogins = 3;
  std::optional<std::string> token = kept_token();
  for (int logins = 0;; token.reset()) {
    if (!token) {
      const std::string json = login_request(login_);
      EtcdReply reply = post({"/v3/auth/authenticate", {}, json, request.limit}, "");
      if (reply.outcome != kAnswer && reply.outcome != kLoginIsOff) return reply;
      token = printable(string_field(reply.answer, "token"));
      keep_token(token);
      ++logins;
    }
    EtcdReply reply = post(request, *token);
    // Early releases of 3.4 refuse a watch whose token is stale as if it lacked permission.
    const bool is_stale = reply.outcome == kNeedsLogin ||
                          (reply.outcome == kDenied && request.stream != nullptr && logins == 0);
    if (!is_stale || logins == kMostLogins) return reply;
    keep_token(std::nullopt);
  }
}

EtcdReply EtcdMember::post(HttpRequest request, const std::string& token) try {
  // With this header, a member that has no leader refuses at once and ends its watches.
  request.headers += "Grpc-Metadata-Hasleader: true\r\n";
  // By this header etcd knows a request from its gateway. Without it, a request that has no token
  // is taken to be from the user that the member's own certificate names.
  request.headers += "Accept: application/json\r\n";
  if (!token.empty()) request.headers += text("Authorization: ", token, "\r\n");
  const std::string body = http_.post(request);
  return request.stream != nullptr ? EtcdReply::parse_watch(body) : EtcdReply::parse(body);
} catch (const Error& error) {
  if (error.code() == Code::kCancelled) throw;
  // A token names a place in etcd's log. A member that was rebuilt with a shorter log does not
  // refuse such a token, but waits in silence to reach that place.
  if (error.code() == Code::kTimeout && request.stream == nullptr) keep_token(std::nullopt);
  return {EtcdOutcome::kWrongMember, error.what()};
}

std::optional<std::string> EtcdMember::kept_token() {
  const std::scoped_lock lock(mutex_);
  return token_;
}

void EtcdMember::keep_token(std::optional<std::string> token) {
  const std::scoped_lock lock(mutex_);
  token_ = std::move(token);
}

}  // namespace towline::pooling
