#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <towline/transport/group.hpp>

namespace towline {

/// Forms a group of the ranks that share `store`. The ranks may form many groups, as long as all
/// form them in the same order.
Group join_group(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                 const GroupOptions& options = {});

/// Forms a group of the processes that `torchrun` started, or any launcher that sets RANK,
/// WORLD_SIZE, MASTER_ADDR and MASTER_PORT. They need not all be the same program.
Group join_launched_group(const GroupOptions& options = {});

}  // namespace towline
