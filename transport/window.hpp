#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/grant.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

class Mesh;

/// The tensors that a group's ranks have shared with each other. Any thread may use it.
/// Dropping it takes this rank's away, so meet the others first.
class Window {
 public:
  /// `Peer::read`, from what another rank shares. That rank's program takes no part.
  Transfer read(int rank, TensorSet into, TransferOptions options = {}) const;

 private:
  friend class Group;
  Window(std::shared_ptr<Mesh> mesh, std::vector<int> members, Grant grant)
      : mesh_(std::move(mesh)), members_(std::move(members)), grant_(std::move(grant)) {}

  std::shared_ptr<Mesh> mesh_;
  std::vector<int> members_;
  /// Every rank's has this name.
  Grant grant_;
};

}  // namespace towline
