#pragma once

#include <towline/engine/pool/version_info.hpp>
#include <towline/engine/source.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

/// One version in a pool. While this or one of its transfers lives, and its client stays connected,
/// the node keeps the version, even if it is removed.
class Weights : public Source {
 public:
  virtual const VersionInfo& info() const = 0;
};

/// A client of a pool node. Copies are the same client, and any thread may use one.
/// When the connection is lost, the calls under way fail and the next call reconnects.
class Pool {
 public:
  /// Connects at once, through `agent`.
  Pool(std::string_view address, Agent agent);
  /// Connects at once, through an agent of its own that does not listen.
  explicit Pool(std::string_view address, AgentOptions options = {});

  const Agent& agent() const;
  /// The connection to the node.
  Peer peer() const;

  /// Copies `tensors` to the node as the newest version of `name`, whole or not at all.
  VersionInfo publish(const std::string& name, const TensorSet& tensors) const;

  /// Writes some of a draft's tensors, and waits for that.
  using Write = std::function<void(const TensorSet&)>;
  /// The same in parts, so that they need not all exist at once. `write_all` must write each tensor
  /// of `layout`; if it throws, nothing is published.
  VersionInfo publish(const std::string& name, const Layout& layout,
                      const std::function<void(const Write&)>& write_all) const;

  /// Pins `version`, or the one that is newest now. Throws NotFoundError.
  std::shared_ptr<const Weights> open(const std::string& name,
                                      std::optional<uint64_t> version = std::nullopt) const;

  /// Every version, by name and then number.
  std::vector<VersionInfo> list() const;

  /// Removes `version`, or all of the name's, and returns what went. Throws NotFoundError.
  std::vector<VersionInfo> remove(const std::string& name,
                                  std::optional<uint64_t> version = std::nullopt) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace towline
