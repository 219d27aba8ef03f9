// Streams a LibTorch module block by block from a pool node in another process, and checks that its
// output equals the resident module's bit for bit.
//
//   stream_module [BACKEND]

#include <ATen/ops/gelu.h>
#include <ATen/ops/randn.h>
#include <sys/prctl.h>
#include <torch/nn/modules/linear.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include <towline/engine/module.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/storage/tensor/borrow.hpp>

namespace {

constexpr int64_t kWidth = 256;
constexpr size_t kBlocks = 6;

struct Block : torch::nn::Module {
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 2 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(2 * kWidth, kWidth));

  at::Tensor forward(const at::Tensor& x) { return x + down(at::gelu(up(x))); }
};

struct Model : torch::nn::Module {
  torch::nn::ModuleList blocks = register_module("blocks", torch::nn::ModuleList());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, kWidth));

  Model() {
    for (size_t i = 0; i < kBlocks; ++i) blocks->push_back(std::make_shared<Block>());
  }

  // LibTorch's modules have no hooks, so the forward pass says when each block runs.
  at::Tensor forward(at::Tensor x, towline::Streamer* streamer = nullptr) {
    for (size_t i = 0; i < kBlocks; ++i) {
      const auto block = [&] { return blocks->at<Block>(i).forward(x); };
      x = streamer != nullptr ? streamer->run(i, block) : block();
    }
    return head(x);
  }
};

/// Starts a pool node in a child process that ends with this one, and returns its address.
std::string start_node(const towline::AgentOptions& options) {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) towline::throw_errno(errno, "cannot make a pipe");
  std::array<char, 256> address{};
  if (::fork() == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    const towline::PoolNode node(options);
    node.address().copy(address.data(), address.size() - 1);
    if (::write(ends[1], address.data(), address.size()) > 0) ::pause();
    std::_Exit(0);
  }
  ::close(ends[1]);
  if (::read(ends[0], address.data(), address.size()) <= 0) {
    throw towline::ConnectionError("the pool node did not start");
  }
  return address.data();
}

bool run(const towline::AgentOptions& options) {
  const std::string node = start_node(options);
  const at::NoGradGuard no_grad;
  const at::Tensor x = at::randn({4, kWidth});
  Model resident;
  const at::Tensor expected = resident.forward(x);
  towline::Pool(node, options).publish("mlp", towline::borrow(towline::state_of(resident).all()));

  Model model;  // The pool's weights will replace the model's own random ones.
  const towline::Pool pool(node, options);
  towline::Streamer streamer = towline::offload(model, {.source = pool.open("mlp")});
  std::cout << "backend: " << pool.peer().route() << '\n';

  bool passed = true;
  for (int pass = 1; pass <= 3; ++pass) {
    const bool equal = model.forward(x, &streamer).equal(expected);
    // Each RDMA rail has one registration for each slot, and one for the weights outside the
    // blocks.
    const uint64_t registrations = pool.agent().stats().registrations;
    std::cout << "pass " << pass << ": output " << (equal ? "equal" : "DIFFERENT") << ", "
              << registrations << " registrations so far\n";
    passed = passed && equal;
  }
  const towline::Streamer::Stats stats = streamer.stats();
  std::cout << stats.blocks.size() << " blocks through " << stats.slots << " slots of "
            << towline::format_bytes(stats.slot_bytes) << ", beside "
            << towline::format_bytes(stats.resident_bytes) << " of other weights; stalled for "
            << towline::format_duration(stats.stall_time) << '\n';
  return passed;
}

}  // namespace

int main(int count, char** words) try {
  return run({.backend = count > 1 ? words[1] : "auto"}) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
