#pragma once

#include <memory>
#include <string>

namespace towline {

class ExposedGrant;
class Server;

/// A grant is memory that an agent lets its peers reach by name. Destroying the handle revokes it.
class Grant {
 public:
  Grant(Grant&&) = default;
  Grant& operator=(Grant&& other) noexcept;
  ~Grant();

  const std::string& name() const;

  /// Revokes the grant. Once this returns, no peer writes to the memory, a read that overlapped the
  /// call has failed or holds the old bytes whole, and the name is free. A peer that does not
  /// release the grant within `revoke_timeout` is disconnected. Any thread may call this, any
  /// number of times.
  void revoke() const;

  /// Makes the grant outlast this handle. It then lasts until `revoke` is called or the agent
  /// closes.
  void keep() { kept_ = true; }

 private:
  friend class Agent;
  Grant(std::shared_ptr<Server> server, std::shared_ptr<ExposedGrant> exposed);

  std::shared_ptr<Server> server_;
  std::shared_ptr<ExposedGrant> exposed_;
  bool kept_ = false;
};

}  // namespace towline
