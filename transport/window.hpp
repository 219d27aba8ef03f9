#pragma once

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/grant.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

class Mesh;

/// A window holds the tensors that a group's ranks have shared with each other. Any thread may use
/// it. Dropping it withdraws this rank's tensors, so meet the other ranks at a barrier first.
class Window {
 public:
  /// Works like `Peer::read`, from what another rank shares. That rank's program takes no part.
  Transfer read(int rank, TensorSet into, TransferOptions options = {}) const;

 private:
  friend class Group;
  Window(std::shared_ptr<Mesh> mesh, std::vector<int> members, Grant grant)
      : mesh_(std::move(mesh)), members_(std::move(members)), grant_(std::move(grant)) {}

  std::shared_ptr<Mesh> mesh_;
  std::vector<int> members_;
  /// This rank's grant. Every rank's grant has the same name.
  Grant grant_;
};

}  // namespace towline
