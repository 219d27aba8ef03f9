#pragma once

#include <towline/engine/pool/node/evictor.hpp>

namespace towline::pooling {

/// Looks after a node's own shares in the background. It drops surplus shares, repairs damaged
/// files, and loads shares that are only on disk while memory is free. PoolNode only creates and
/// destroys it. It runs once a period on its own thread.
class ShareMaintainer {
 public:
  /// `node` and `evictor` must outlive the maintainer.
  ShareMaintainer(NodeContext& node, Evictor& evictor);

 private:
  void run();
  void repair_file(const HeldVersion& version, Arc arc);
  void page_in(const HeldVersion& version, Arc arc);

  NodeContext& node_;
  Evictor& evictor_;
  Clock::time_point next_repair_;
  PeriodicTask task_;
};

}  // namespace towline::pooling
