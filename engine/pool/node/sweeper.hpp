#pragma once

#include <set>

#include <towline/engine/pool/directory/directory.hpp>
#include <towline/engine/pool/node/shelf.hpp>

namespace towline::pooling {

/// Keeps a node's shelf and the directory in step. It frees what is neither listed nor pinned, but
/// never while the directory is out of reach; and when the directory has lost its keys, it lists
/// the node's versions again. Any thread may use it. Its state belongs to its routines.
class Sweeper {
 public:
  /// `shelf` and `directory` must outlive it.
  Sweeper(Shelf& shelf, Directory& directory, const AgentOptions& options);

  /// Ends when a sweep that had not begun is over.
  Event sweep();
  void stop();

  /// How the last attempt to reach the directory went.
  Status contact() const;

 private:
  void watch();
  void run();
  void announce(std::vector<Record> records);

  Shelf& shelf_;
  Directory& directory_;
  const Duration grace_;
  /// Otherwise a sweep asks nothing while all that is held is listed.
  std::atomic<bool> stale_ = true;
  std::string epoch_;
  std::set<ContentId> listed_;
  /// Until when each of those that were held as the keys were lost is kept, for its pins to return.
  std::map<ContentId, Clock::time_point> spared_;
  Directory::Revision seen_ = 0;
  mutable std::mutex contact_mutex_;
  Status contact_;
  Routine sweeping_;
  Routine watching_;
};

}  // namespace towline::pooling
