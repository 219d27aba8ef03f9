#pragma once

#include <towline/engine/pool/node/evictor.hpp>

namespace towline::pooling {

/// Looks after a node's own shares in the background. It drops those that are surplus, mends
/// damaged files, and loads what is only on disk while memory is free. Any thread may use it.
class ShareMaintainer {
 public:
  /// Both must outlive it.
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
