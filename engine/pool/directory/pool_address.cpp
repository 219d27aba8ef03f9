#include <towline/common/parse.hpp>
#include <towline/engine/pool/directory/etcd.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/directory/remote_table.hpp>
#include <towline/engine/pool/version_info.hpp>

namespace towline::pooling {

PoolAddress::PoolAddress(std::string_view spelled) : spelled_(trim(spelled)) {
  if (spelled_.starts_with(EtcdAddress::kScheme)) {
    EtcdAddress::parse(spelled_);
  } else if (spelled_.find("://") != std::string::npos) {
    throw InvalidArgumentError(quote(spelled),
                               " is not a pool's address (write HOST:PORT or etcd://HOST:PORT)");
  } else {
    spelled_ = Address::parse(spelled_, kDefaultPoolPort).str();
  }
}

std::string PoolAddress::home() const {
  return spelled_.starts_with(EtcdAddress::kScheme) ? "" : spelled_;
}

std::shared_ptr<KeyStore> PoolAddress::open(Roster& roster) const {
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
