#pragma once

#include <towline/engine/pool/node/evictor.hpp>

namespace towline::pooling {

/// Looks after a node's own shares in the background. It drops those that are surplus, mends
/// damaged files, and loads what is only on disk while memory is free. Any thread may use it.
class Upkeep {
 public:
  /// Both must outlive it.
  Upkeep(NodeContext& node, Evictor& evictor);

 private:
  void run();
  void mend(const Holding& holding, Arc arc);
  void page_in(const Holding& holding, Arc arc);

  NodeContext& node_;
  Evictor& evictor_;
  Clock::time_point next_mend_;
  PeriodicTask routine_;
};

}  // namespace towline::pooling
