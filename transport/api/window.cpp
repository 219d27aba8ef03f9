#include <towline/transport/group/mesh.hpp>
#include <towline/transport/window.hpp>

namespace towline {

Transfer Window::read(int rank, TensorSet into, TransferOptions options) const {
  if (rank < 0 || rank >= std::ssize(members_) || members_[rank] == mesh_->rank()) {
    throw InvalidArgumentError("rank ", rank, " is not one of the group's other ranks");
  }
  const Peer& owner = mesh_->peer(members_[rank]);
  return Transfer::all({owner.read(grant_.name(), std::move(into), std::move(options))},
                       text("from rank ", members_[rank]));
}

}  // namespace towline
