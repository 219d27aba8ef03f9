#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/files/checkpoint_writer.hpp>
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

void save_safetensors(const TensorSet& tensors, const std::filesystem::path& path,
                      std::optional<uint64_t> max_shard_size, Progress* progress) {
  await(mark_current_streams(tensors.memory()));
  const auto read = [&](const Plan& plan, const Memory& into) {
    copy_now(plan, tensors.memory(), into);
  };
  write_checkpoint(tensors.layout(), read, {}, {path, max_shard_size}, progress);
}

}  // namespace towline
