#pragma once

#include <list>

#include <towline/engine/pool/client/fetcher.hpp>
#include <towline/engine/pool/client/mirror.hpp>
#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/directory/pool_address.hpp>
#include <towline/engine/pool/protocol/version_layout.hpp>
#include <towline/storage/layout/plan_cache.hpp>

namespace towline::pooling {

/// Returns the number that the directory takes for `version`, where 0 means that none was given.
inline uint64_t version_number(std::optional<uint64_t> version) {
  if (version == 0) throw InvalidArgumentError("versions count from 1");
  return version.value_or(0);
}

class PublishedCopy;

/// Holds the state behind a Pool: its connections, directory, fetcher and caches. The Pool, its
/// Weights and its drafts share it, and call it on the user's threads. A RecordedSource that reads
/// from those Weights also calls it, on that source's own copy thread. Any thread may use it.
class PoolClient {
 public:
  /// Makes a client, and checks that the directory answers. A forked child never destroys a client
  /// that it inherits.
  static std::shared_ptr<PoolClient> connect(std::string_view address, Agent agent);
  /// Use `connect` instead. This is public only so that `make_process_bound` can call it.
  PoolClient(std::string_view address, Agent agent);

  const PoolAddress& address() const { return address_; }
  const Agent& agent() const { return peers_.agent(); }

  // These accessors throw in a forked child, and after `close`.
  PeerCache& peers() { return checked(peers_); }
  Directory& directory() { return checked(directory_); }
  Fetcher& fetcher() { return checked(fetcher_); }
  Mirrors& mirrors() { return checked(mirrors_); }
  PlanCache& plans() { return checked(plans_); }

  /// Throws an AccessError that names `action` if this client has only the readers' token.
  void check_may(std::string_view action) const;

  /// Asks every node for its load, and returns those that answer.
  std::vector<NodeCapacity> query_capacities(SweepMode sweep = SweepMode::kOnce);

  /// Returns a version's layout. It is fetched from a holder, unless it equals the last one opened
  /// under that name. Versions whose tensors are laid out alike share one Layout, and so their
  /// plans.
  VersionLayout layout_of(LiveExtentMap& extent_map);

  /// Fetches a version's serialised layout, with its attachments.
  std::string find_layout(LiveExtentMap& extent_map);

  /// Takes away the copy of what was last published under `name`. Returns null if there is none.
  std::shared_ptr<PublishedCopy> take_published_copy(const std::string& name);
  void keep_published_copy(const std::string& name, std::shared_ptr<PublishedCopy> copy);
  /// Returns the rate of the last long write to the nodes, or 0 if there has been none.
  uint64_t write_rate() const { return write_rate_; }
  void note_write_rate(uint64_t rate) { write_rate_ = rate; }

  /// Returns the highest version number that this client has seen for `name`.
  uint64_t highest_number(const std::string& name);
  /// Returns what `number` meant when this client opened it, if it is among the last few opened.
  std::optional<Directory::SeenVersion> find_seen(const std::string& name, uint64_t number);
  /// Remembers that a version exists, and what its number meant if the client has `opened` it.
  void note_seen(const VersionInfo& info,
                 std::optional<Directory::SeenVersion> opened = std::nullopt);

  void close();

 private:
  struct CachedLayout {
    uint64_t layout_digest = 0;
    VersionLayout layout;
  };

  struct SeenVersions {
    uint64_t highest = 0;
    /// These are the versions that were opened last, the latest first.
    std::list<std::pair<uint64_t, Directory::SeenVersion>> opened;
  };

  template <class Member>
  Member& checked(Member& member) const {
    if (process_.inherited()) {
      throw InvalidArgumentError(
          "this pool client belongs to the parent process (make one after the fork)");
    }
    if (closed_) pool_closed().check();
    return member;
  }

  CachedLayout& cached_layout(const std::string& name);

  const ProcessMark process_;
  const PoolAddress address_;
  PeerCache peers_;
  Directory directory_;
  Fetcher fetcher_;
  Mirrors mirrors_;
  PlanCache plans_;
  std::atomic<bool> closed_ = false;
  std::atomic<uint64_t> write_rate_ = 0;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<PublishedCopy>> published_copies_;
  std::map<std::string, CachedLayout> layouts_;
  /// No name is ever dropped from this map, because a number cannot be fetched again from a
  /// directory that has lost it.
  std::map<std::string, SeenVersions> numbers_;
};

}  // namespace towline::pooling
