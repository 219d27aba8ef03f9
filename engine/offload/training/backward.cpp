#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include <towline/engine/offload/training/backward.hpp>

namespace towline {
namespace {

class NodePreHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit NodePreHook(std::shared_ptr<const std::function<void()>> hook)
      : hook_(std::move(hook)) {}

  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    (*hook_)();
    return gradients;
  }

 private:
  std::shared_ptr<const std::function<void()>> hook_;
};

bool is_hooked(const torch::autograd::Node& node) {
  return std::ranges::any_of(node.pre_hooks(), [](const auto& hook) {
    return dynamic_cast<const NodePreHook*>(hook.get()) != nullptr;
  });
}

/// Returns true if the node runs on `device`. Another device's nodes run on another thread, at the
/// same time as this device's.
bool runs_on(const torch::autograd::Node& node, c10::Device device) {
  for (uint32_t input = 0; input < node.num_inputs(); ++input) {
    if (node.input_metadata(input).device() == device) return true;
  }
  return false;
}

std::atomic<bool (*)(const at::Tensor&)> own_hooks_test = nullptr;

}  // namespace

std::optional<int> current_backward() {
  const int number = torch::autograd::get_current_graph_task_id();
  return number < 0 ? std::nullopt : std::optional(number);
}

std::weak_ptr<void> at_backward_end(std::function<void()> callback) {
  const auto held = std::make_shared<std::function<void()>>(std::move(callback));
  torch::autograd::Engine::get_default_engine().queue_callback([held] { (*held)(); });
  return held;
}

bool has_post_accumulate_hook(const at::Tensor& leaf) {
  if (!torch::autograd::impl::post_acc_grad_hooks(leaf)) return false;
  const auto are_all_ours = own_hooks_test.load();
  return are_all_ours == nullptr || !are_all_ours(leaf);
}

void recognise_own_hooks(bool (*are_all_ours)(const at::Tensor& leaf)) {
  own_hooks_test = are_all_ours;
}

uint64_t next_node_number() { return at::sequence_number::peek(); }

void hook_nodes(at::TensorList outputs, uint64_t first, c10::Device device,
                std::function<void()> inside, std::function<void()> beyond) {
  const auto for_inside = std::make_shared<const std::function<void()>>(std::move(inside));
  const auto for_beyond = std::make_shared<const std::function<void()>>(std::move(beyond));
  std::unordered_set<const torch::autograd::Node*> seen;
  std::vector<torch::autograd::Node*> pending;
  const auto reach = [&](torch::autograd::Node* node) {
    // Only this thread's nodes are hooked. Each thread numbers its own nodes, and a recomputation
    // runs on one of autograd's threads.
    if (node == nullptr || node->thread_id() != at::RecordFunction::currentThreadId() ||
        node->sequence_nr() >= next_node_number() || !seen.insert(node).second) {
      return;
    }
    const bool is_inside = node->sequence_nr() >= first;
    if (is_inside) pending.push_back(node);
    if (runs_on(*node, device) && (is_inside || !is_hooked(*node))) {
      node->add_pre_hook(std::make_unique<NodePreHook>(is_inside ? for_inside : for_beyond));
    }
  };
  for (const at::Tensor& output : outputs) {
    if (output.defined()) reach(output.grad_fn().get());
  }
  while (!pending.empty()) {
    const torch::autograd::Node& node = *pending.back();
    pending.pop_back();
    for (const torch::autograd::Edge& edge : node.next_edges()) reach(edge.function.get());
  }
}

}  // namespace towline
