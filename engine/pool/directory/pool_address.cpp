#include <algorithm>

#include <towline/common/parse.hpp>
#include <towline/engine/pool/directory/etcd.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>
#include <towline/engine/pool/version_info.hpp>

namespace towline::pooling {
namespace {

std::string checked_address(std::string_view written) try {
  if (EtcdAddress::has_scheme(written)) {
    EtcdAddress::parse(written);
    return std::string(written);
  }
  // What follows a "?" is not quoted, since it might hold a password.
  const std::string_view place = written.substr(0, written.find('?'));
  if (place != written || place.find("://") != std::string_view::npos) {
    throw InvalidArgumentError(quote(place), place == written ? "" : " with settings",
                               " is not a pool's address (write HOST:PORT, etcd://HOST:PORT or "
                               "etcd+https://HOST:PORT)");
  }
  return Address::parse(written, kDefaultPoolPort).str();
} catch (const InvalidArgumentError&) {
  // The message might quote the password of a "USER:PASSWORD@HOST". An "@" that is only
  // part of a setting's value follows both a "?" and a "=".
  if (written.find('@') >= std::max(written.find('?'), written.find('='))) throw;
  throw InvalidArgumentError(
      "a pool's address takes no USER:PASSWORD@, since addresses are shown and logged (write "
      "etcd+https://HOST:PORT/FOLDER?user=NAME&password_file=PATH)");
}

}  // namespace

PoolAddress::PoolAddress(std::string_view written) : written_(checked_address(trim(written))) {}

std::string PoolAddress::home() const { return EtcdAddress::has_scheme(written_) ? "" : written_; }

std::shared_ptr<KeyStore> PoolAddress::open(PeerCache& peers) const {
  if (!home().empty()) return open_remote_table(peers);
  return open_etcd(EtcdAddress::parse(written_), peers.agent().options());
}

void PoolAddress::check_reachable(const Agent& agent) const {
  if (agent.address().empty()) {
    throw InvalidArgumentError(
        "others in the pool cannot reach an agent that does not listen (give it `listen`)");
  }
  const Address pool =
      home().empty() ? EtcdAddress::parse(written_).members.front() : Address::parse(written_);
  if (Address::parse(agent.address()).is_loopback() && !pool.is_loopback()) {
    throw InvalidArgumentError("others in the pool at ", written_, " cannot reach ",
                               agent.address(),
                               " (listen on an address that they can, such as 0.0.0.0)");
  }
}

}  // namespace towline::pooling
