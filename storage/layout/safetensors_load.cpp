#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/safetensors.hpp>

namespace towline {

TensorSet load_safetensors(const std::filesystem::path& path, Location location,
                           Progress* progress) {
  const Checkpoint checkpoint = Checkpoint::tensors_only(path);
  TensorSet tensors = TensorSet::allocate(Layout(checkpoint.layout().entries()), location);
  Plan everything;
  everything.add({0, 0, tensors.layout().nbytes()});
  await(mark_current_streams(tensors.memory()));
  checkpoint.read(everything, tensors.memory(), false, progress);
  return tensors;
}

}  // namespace towline
