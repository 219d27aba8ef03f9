#pragma once

#include <map>
#include <mutex>

#include <towline/engine/pool/protocol.hpp>
#include <towline/transport/agent.hpp>

namespace towline {

/// What one node holds, and the memory that it takes. Any thread may use it.
/// It must outlive every Content that it makes.
class Directory {
 public:
  /// Tensors in the node's memory, and the grant on them. They go with the last reference, so a
  /// removed version stays readable for those who have it pinned.
  struct Content {
    VersionInfo info;
    pool_protocol::ContentId id{};
    std::shared_ptr<void> reservation;
    TensorSet tensors;
    std::optional<Grant> grant;
  };

  Directory(Agent agent, uint64_t capacity);
  ~Directory();

  /// Room for a version, which a peer may write to. No reader can find it.
  std::shared_ptr<Content> draft(std::string name, const Layout& layout);
  /// The same for tensors that are already here.
  std::shared_ptr<Content> draft(std::string name, TensorSet tensors);
  /// Shuts out the writer, then makes the draft its name's newest version.
  VersionInfo commit(const std::shared_ptr<Content>& draft);

  /// A `version` of 0 is the newest. Throws NotFoundError.
  std::shared_ptr<const Content> find(const std::string& name, uint64_t version) const;
  std::vector<VersionInfo> list() const;
  /// A `version` of 0 is all of them. Throws NotFoundError.
  std::vector<VersionInfo> remove(const std::string& name, uint64_t version);

 private:
  struct History {
    /// Kept after a removal, so that a number never names two contents.
    uint64_t last = 0;
    std::map<uint64_t, std::shared_ptr<const Content>> versions;
  };

  std::shared_ptr<Content> reserve(std::string name, const Layout& layout);
  const History& find_history(const std::string& name, uint64_t version) const;

  Agent agent_;
  uint64_t capacity_;
  mutable std::mutex mutex_;
  uint64_t used_ = 0;
  std::map<std::string, History> names_;
};

}  // namespace towline
