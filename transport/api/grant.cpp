#include <towline/transport/grant.hpp>
#include <towline/transport/target/server.hpp>

namespace towline {

Grant::Grant(std::shared_ptr<Server> server, std::shared_ptr<ExposedGrant> exposed)
    : server_(std::move(server)), exposed_(std::move(exposed)) {}

Grant& Grant::operator=(Grant&& other) noexcept {
  Grant replaced(std::move(other));
  std::swap(server_, replaced.server_);
  std::swap(exposed_, replaced.exposed_);
  std::swap(kept_, replaced.kept_);
  return *this;
}

Grant::~Grant() {
  if (!kept_) revoke();
}

const std::string& Grant::name() const { return exposed_->name(); }

void Grant::revoke() const {
  if (server_) server_->revoke(exposed_);
}

}  // namespace towline
