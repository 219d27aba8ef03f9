#include <algorithm>

#include <towline/common/error.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/pool/directory/etcd_cluster.hpp>

namespace towline::pooling {

EtcdCluster::EtcdCluster(const EtcdAddress& address, const AgentOptions& options)
    : folder_(address.folder),
      user_(address.login.user),
      // A member that has frozen must be passed over in good time for a lease to be renewed.
      member_timeout_(address.members.size() == 1
                          ? options.connect_timeout
                          : std::min(options.connect_timeout, options.peer_timeout / 4)),
      longest_wait_(options.connect_timeout) {
  if (address.tls) check_tls_files(*address.tls);
  for (const Address& member : address.members) {
    members_.emplace_back(member, address.tls, address.login);
  }
}

Json EtcdCluster::call(std::string_view path, const Json& request, std::string_view action) {
  const std::string json = request.dump();
  return ask({path, {}, json, member_timeout_}, action);
}

void EtcdCluster::watch(const Json& request, Duration timeout) {
  // A watch is kept short, since a member that has frozen looks like one with nothing to report.
  const HttpStreamLimit stream{
      Clock::now() + std::min(timeout, longest_wait_), [](std::string_view body) {
        // The first line says that the watch has begun, unless it is a refusal.
        return std::ranges::count(body, '\n') > 1 ||
               EtcdReply::parse_watch(body.substr(0, body.find('\n'))).outcome !=
                   EtcdOutcome::kAnswer;
      }};
  const std::string json = request.dump();
  ask({"/v3/watch", {}, json, member_timeout_, &stream}, "watch the pool's keys");
}

Json EtcdCluster::ask(HttpRequest request, std::string_view action) {
  using enum EtcdOutcome;
  const auto deadline = Clock::now() + longest_wait_;
  while (true) {
    std::string failures;
    bool may_recover = false;
    const size_t first = preferred_;
    for (size_t tried = 0; tried < members_.size(); ++tried) {
      size_t index = (first + tried) % members_.size();
      EtcdMember& member = members_[index];
      if (request.stream != nullptr) {
        request.limit = std::min(member_timeout_, request.stream->until - Clock::now());
      }
      EtcdReply reply = member.ask(request);
      if (reply.outcome == kAnswer) return std::move(reply.answer);
      if (reply.outcome != kWrongMember && reply.outcome != kUnavailable) {
        throw_refusal(member, reply, action);
      }
      // A watch that has reached its own time limit does not mean that the member has failed.
      if (request.stream != nullptr && Clock::now() >= request.stream->until) return {};
      preferred_.compare_exchange_strong(index, (index + 1) % members_.size());
      may_recover = may_recover || reply.outcome == kUnavailable;
      failures += text(tried == 0 ? "" : "; nor at ", member.address().str(), ": ", reply.why);
    }
    if (!may_recover || Clock::now() >= deadline) {
      throw ConnectionError("cannot reach etcd at ", failures);
    }
    pause_interruptibly(std::chrono::milliseconds(100));
  }
}

void EtcdCluster::throw_refusal(const EtcdMember& member, const EtcdReply& reply,
                                std::string_view action) const {
  using enum EtcdOutcome;
  const std::string etcd = text("etcd at ", member.address().str());
  if (reply.outcome == kNotFound) throw NotFoundError(etcd, ": ", reply.why);
  if (reply.outcome == kExhausted) throw ResourceError(etcd, ": ", reply.why);
  if (reply.outcome == kNamedCertificate) {
    throw AccessError(etcd,
                      " has login turned on, and its JSON gateway then refuses a client "
                      "certificate that has a common name (use one with no CN in its subject, and "
                      "give `user` and `password_file`)");
  }
  if (user_.empty() && (reply.outcome == kNeedsLogin || reply.outcome == kDenied)) {
    throw AccessError(etcd, " wants a login (give `user` and `password_file` in the address)");
  }
  if (reply.outcome == kWrongPassword) {
    throw AccessError(etcd, " refused the login of ", quote(user_),
                      ": there is no such user, or the password in `password_file` is wrong");
  }
  if (reply.outcome == kDenied) {
    throw AccessError(etcd, " refused: the user ", quote(user_), " may not ", action,
                      " (use one whose role has that permission under ", quote(folder_), ")");
  }
  throw AccessError(etcd, " refused: ", reply.why);
}

}  // namespace towline::pooling
