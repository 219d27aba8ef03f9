#include <algorithm>

#include <towline/common/parse.hpp>
#include <towline/engine/pool/directory/etcd.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>
#include <towline/engine/pool/version_info.hpp>

namespace towline::pooling {
namespace {

std::string checked_spelling(std::string_view spelled) try {
  if (EtcdAddress::has_scheme(spelled)) {
    EtcdAddress::parse(spelled);
    return std::string(spelled);
  }
  // What follows a "?" is not quoted, since it might hold a password.
  const std::string_view place = spelled.substr(0, spelled.find('?'));
  if (place != spelled || place.find("://") != std::string_view::npos) {
    throw InvalidArgumentError(quote(place), place == spelled ? "" : " with settings",
                               " is not a pool's address (write HOST:PORT, etcd://HOST:PORT or "
                               "etcd+https://HOST:PORT)");
  }
  return Address::parse(spelled, kDefaultPoolPort).str();
} catch (const InvalidArgumentError&) {
  // The message might quote the password of a "USER:PASSWORD@HOST". An "@" that is only
  // part of a setting's value follows both a "?" and a "=".
  if (spelled.find('@') >= std::max(spelled.find('?'), spelled.find('='))) throw;
  throw InvalidArgumentError(
      "a pool's address takes no USER:PASSWORD@, since addresses are shown and logged (write "
      "etcd+https://HOST:PORT/FOLDER?user=NAME&password_file=PATH)");
}

}  // namespace

PoolAddress::PoolAddress(std::string_view spelled) : spelled_(checked_spelling(trim(spelled))) {}

std::string PoolAddress::home() const { return EtcdAddress::has_scheme(spelled_) ? "" : spelled_; }

std::shared_ptr<KeyStore> PoolAddress::open(PeerCache& roster) const {
  if (!home().empty()) return open_remote_table(roster);
  return open_etcd(EtcdAddress::parse(spelled_), roster.agent().options());
}

void PoolAddress::check_reachable(const Agent& agent) const {
  if (agent.address().empty()) {
    throw InvalidArgumentError(
        "others in the pool cannot reach an agent that does not listen (give it `listen`)");
  }
  const Address pool =
      home().empty() ? EtcdAddress::parse(spelled_).members.front() : Address::parse(spelled_);
  if (Address::parse(agent.address()).is_loopback() && !pool.is_loopback()) {
    throw InvalidArgumentError("others in the pool at ", spelled_, " cannot reach ",
                               agent.address(),
                               " (listen on an address that they can, such as 0.0.0.0)");
  }
}

}  // namespace towline::pooling
