#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>

#include <towline/engine/offload/initializer.hpp>
#include <towline/engine/offload/placement/partition.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/placement.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

namespace towline {
namespace {

/// Seeds a device's default generator, and restores the generator's state when it is destroyed.
class SeedScope {
 public:
  SeedScope(c10::Device device, uint64_t seed)
      : generator_(at::globalContext().defaultGenerator(device)) {
    const std::scoped_lock lock(generator_.mutex());
    before_ = generator_.get_state();
    generator_.set_current_seed(seed);
  }
  SeedScope(const SeedScope&) = delete;
  SeedScope& operator=(const SeedScope&) = delete;
  ~SeedScope() {
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(before_);
  }

 private:
  at::Generator generator_;
  at::Tensor before_;
};

}  // namespace

void Initializer::run(const std::string& block, const Device* device) const {
  if (!fill) throw InvalidArgumentError("the initializer has no function");
  Checksum mixed;
  mixed.add(std::as_bytes(std::span(&seed, 1)));
  mixed.add(std::as_bytes(std::span(block)));
  const SeedScope on_cpu(c10::kCPU, mixed.value());
  std::optional<SeedScope> on_device;
  if (device != nullptr) on_device.emplace(to_torch(device), mixed.value());
  const at::NoGradGuard no_gradients;
  fill(block);
}

Arena initialize(const ModelState& model, const std::vector<std::string>& blocks,
                 const Initializer& initializer, Location location, const Adjacent& adjacent) {
  const Partition parts(model, blocks);
  NamedTensors tensors = model.all();
  tensors.insert(tensors.end(), model.unsaved.begin(), model.unsaved.end());
  tensors = only_on_meta(std::move(tensors));
  if (tensors.empty()) throw InvalidArgumentError("none of the model's tensors is on meta");

  const Layout described = describe(tensors);
  const Adjacent lists = find_adjacent(described.entries(), adjacent);
  const TensorSet set = TensorSet::allocate(pack_layout(described, lists), location);
  const std::vector<Placement> placements = place(set, lists);
  // An initializer may assign new data to a tensor instead of filling it. This copies such data
  // into the arena, and points the tensor there again.
  const auto reclaim = [&](const NamedTensors& part) {
    copy_if_elsewhere(part, set);
    rebind(part, set.layout(), placements);
  };
  const auto fill = [&](const std::string& path, NamedTensors part) {
    part = only_on_meta(std::move(part));
    rebind(part, set.layout(), placements);
    initializer.run(path, set.memory().sole_device());
    reclaim(part);
  };
  try {
    fill("", parts.outside_blocks());
    for (const ModelPart& block : parts.blocks()) fill(block.path, block.tensors);
    reclaim(tensors);
  } catch (...) {
    rebind_to_meta(tensors);
    throw;
  }
  return Arena(set, lists);
}

}  // namespace towline
