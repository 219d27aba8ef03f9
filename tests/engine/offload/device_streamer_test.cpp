// Tests of a whole Streamer on the stand-in driver, whose streams are asynchronous. A copy stands
// in for compute.

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/autograd/custom_function.h>

#include <towline/engine/offload/streamer.hpp>
#include <towline/engine/pool/node.hpp>
#include <towline/engine/reload/reloader.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/movable_storage.hpp>

#include "support/device_values.hpp"
#include "support/ranks.hpp"

namespace at {

/// Autograd runs nothing on a GPU unless PyTorch says that it has one.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*none*/) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*ordinal*/) const override { return true; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace towline::test {
namespace {

/// A block that saves a view of its weight, and in backward notes the first number that it holds.
struct ReadsItsWeight : torch::autograd::Function<ReadsItsWeight> {
  static inline std::vector<int64_t> seen;

  static at::Tensor made_on(c10::Device device) {
    return Arena::empty({{"t", c10::kFloat, {1}}}, Location::on(to_device(device)))["t"];
  }

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight) {
    context->save_for_backward({input, weight.detach()});
    return made_on(kGpu);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& /*grads*/) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    seen.push_back(on_cpu(saved[1])[0][0].item<int64_t>());
    return {made_on(saved[0].device()), {}};
  }
};

/// A model with three blocks, and three tensors that stay resident. Tensor `i` holds `values(i)`.
struct ThreeBlocks {
  const ModelState state{
      {{"a.w", values(0)}, {"b.w", values(1)}, {"c.w", values(2)}, {"head", values(3)}},
      {{"b.mean", values(4).flatten()}},
      "",
      {{"table", values(5)}}};
  OffloadOptions options{.blocks = {"a", "b", "c"}, .device = kGpu};

  NamedTensors all() const {
    NamedTensors tensors = state.all();
    tensors.push_back(state.unsaved[0]);
    return tensors;
  }

  at::Tensor operator[](size_t index) const { return all()[index].second; }

  void expect_values(size_t first, size_t past, c10::Device device, int64_t shift = 0) const {
    for (size_t index = first; index < past; ++index) {
      EXPECT_EQ((*this)[index].device(), device) << index;
      EXPECT_TRUE(at::equal(on_cpu((*this)[index]).view({3, 4}), values(index + shift))) << index;
    }
  }

  void run(Streamer& streamer, int64_t shift = 0) const {
    for (const size_t block : {0, 1, 2, 0, 2}) {
      streamer.run(block, [&] { expect_values(block, block + 1, kGpu, shift); });
    }
    expect_values(3, 5, kGpu, shift);
  }
};

class DeviceStreamer : public TorchDeviceTest {
 protected:
  ThreeBlocks model_;
  const PoolNode node_{options_for("tcp")};
  const Pool pool_{node_.address(), options_for("tcp")};
};

TEST_F(DeviceStreamer, AModelRunsOnTheDeviceAndGoesBackWhereItWas) {
  for (const bool starts_there : {false, true}) {
    ThreeBlocks model;
    if (starts_there) {
      Arena::adopt(model.all(), test_location());
      model.options.device.reset();
    }
    Streamer streamer(model.state, model.options);
    model.expect_values(0, 6, kGpu);
    EXPECT_TRUE(
        test_device()->reaches({reinterpret_cast<uintptr_t>(model[0].const_data_ptr()), 96}))
        << "between its runs, a block is in pinned memory";
    model.run(streamer);
    EXPECT_EQ(streamer.detach().message(), "");
    model.expect_values(0, 6, starts_there ? kGpu : c10::Device(c10::kCPU));
    EXPECT_TRUE(model[0].storage().resizable());
  }
}

TEST_F(DeviceStreamer, AChangeInASlotOrAtHomeIsKept) {
  Streamer streamer(model_.state, model_.options);
  const auto add_ten = [&](size_t index) {
    borrow(values(index + 10).view(model_[index].sizes())).copy_to(borrow(model_[index]));
  };
  streamer.run(1, [&] { add_ten(1); });
  for (const size_t index : {0, 2, 3, 4}) add_ten(index);
  model_.expect_values(0, 3, kGpu, 10);
  model_.run(streamer, 10);
  EXPECT_TRUE(eventually([&] { return streamer.stats().blocks[1].bytes_written_back >= 96; }));
}

TEST_F(DeviceStreamer, APassIsCapturedInAGraphWhoseReplaysSeeEdits) {
  Streamer streamer(model_.state, model_.options);
  model_.run(streamer);
  const Arena seen = Arena::empty({{"t", c10::kLong, {3, 3, 4}}}, Location::pinned(*test_device()));
  const auto copy = [](const void* from, const void* to) {
    test_device()->current_stream()->copy(std::array{
        towline::Run{reinterpret_cast<uintptr_t>(from), reinterpret_cast<uintptr_t>(to), 96}});
  };
  const auto end_capture = driver_controls().capture(test_device()->current_stream()->handle());
  for (int64_t block = 0; block < 3; ++block) {
    streamer.run(block, [&] {
      copy(model_[block].const_data_ptr(), seen["t"][block].const_data_ptr());
      // The last block overwrites its weight with the head's.
      if (block == 2) copy(model_[3].const_data_ptr(), model_[2].mutable_data_ptr());
    });
  }
  const std::function<void()> replay = end_capture();
  const auto expect_replay_sees = [&](std::array<int64_t, 3> numbers) {
    replay();
    test_device()->current_stream()->drain();
    for (int64_t block = 0; block < 3; ++block) {
      EXPECT_TRUE(at::equal(seen["t"][block], values(numbers.at(block)))) << block;
    }
  };
  expect_replay_sees({0, 1, 2});
  borrow(values(11)).copy_to(borrow(model_[1]));
  streamer.run(0, [&] { model_.expect_values(0, 1, kGpu); });
  expect_replay_sees({0, 11, 3});
  streamer.begin_pass();
  streamer.run(1, [&] { model_.expect_values(1, 2, kGpu, 10); });
  streamer.end_pass();
}

TEST_F(DeviceStreamer, ACaptureOfBlocksFromASourceIsRefused) {
  model_.options.publish = {pool_, "m"};
  Streamer streamer(model_.state, model_.options);
  const auto end_capture = driver_controls().capture(test_device()->current_stream()->handle());
  EXPECT_ERROR(streamer.enter(0), InvalidArgumentError, "only blocks that were offloaded to host");
  end_capture();
  model_.run(streamer);
}

TEST_F(DeviceStreamer, AnEditOfASourcesWeightThroughDataIsRefused) {
  model_.options.publish = {pool_, "m"};
  Streamer streamer(model_.state, model_.options);
  const auto take_data = [&] {
    at::Tensor alias = model_[1].variable_data();
    watch_alias(alias);
    return alias;
  };
  streamer.run(1, [&] { on_cpu(take_data()); });
  const at::Tensor earlier = take_data();
  const auto edit = [](const at::Tensor& alias) { borrow(values(9)).copy_to(borrow(alias)); };
  EXPECT_ERROR(streamer.run(1, [&] { edit(take_data()); }), Error, "'b.w' was changed in place");
  EXPECT_ERROR(streamer.run(1, [&] { edit(earlier); }), Error, "'b.w' was changed in place");
  model_.run(streamer);
}

TEST_F(DeviceStreamer, AKernelsWriteToASourcesWeightIsRefusedByTheNextRunOrByDetach) {
  model_.options.publish = {pool_, "m"};
  Streamer streamer(model_.state, model_.options);
  const auto launch = [&](int64_t addend) {
    int64_t* last = model_[1].mutable_data_ptr<int64_t>() + 11;
    const auto entered = test_device()->enter();
    driver_controls().launch(nullptr, [last, addend] {
      *reinterpret_cast<int64_t*>(driver_controls().resolve(last, sizeof(*last))) += addend;
    });
  };
  for (int pass = 0; pass < 3; ++pass) streamer.run(1, [&] { launch(0); });
  streamer.run(1, [&] { launch(1); });
  EXPECT_ERROR(streamer.run(1, [] {}), Error, "'b.w' was changed in place");
  model_.run(streamer);
  streamer.run(1, [&] { launch(1); });
  EXPECT_THAT(streamer.detach().message(), ::testing::HasSubstr("'b.w' was changed in place"));
}

TEST_F(DeviceStreamer, ASlotIsNotRefilledWhileARecordedStreamUsesIt) {
  model_.options.prefetch = 0;
  Streamer streamer(model_.state, model_.options);
  const auto side = test_device()->make_stream();
  const Event released;
  int64_t seen = -1;
  streamer.run(1, [&] {
    side->wait(*test_device()->current_stream()->mark());
    const auto entered = test_device()->enter();
    driver_controls().launch(side->handle(), [&, first = model_[1].const_data_ptr()] {
      released.wait();
      seen = *reinterpret_cast<const int64_t*>(driver_controls().resolve(first, sizeof(seen)));
    });
    model_[1].record_stream(to_torch_stream(*side));
  });
  streamer.run(2, [] {});
  const Event next_ran = Event::record(*test_device()->current_stream());
  EXPECT_ERROR(next_ran.wait(50ms), TimeoutError, "");
  released.set();
  side->mark()->wait();
  EXPECT_EQ(seen, 1);
}

TEST_F(DeviceStreamer, ItsPassesAreThoseOfTheModelsReloaders) {
  pool_.publish("m", borrow(model_.state.all()));
  Streamer streamer(model_.state, model_.options);
  streamer.begin_pass();
  EXPECT_ERROR(Reloader(model_.state).reload(*pool_.open("m"), model_.state), InvalidArgumentError,
               "this thread holds the weights");
  streamer.end_pass();
  Reloader(model_.state).reload(*pool_.open("m"), model_.state);
  EXPECT_EQ(Reloader(model_.state).version(), 1);
}

TEST_F(DeviceStreamer, PublishedWithinBudgetsAndThenUpdated) {
  model_.options.publish = {pool_, "m"};
  model_.options.budget = 4 * kMiB - 1;
  EXPECT_ERROR(Streamer(model_.state, model_.options), InvalidArgumentError, "minimum is 4.0 MiB");
  model_.options.budget = 4 * kMiB;
  model_.options.host_budget = 100;
  Streamer streamer(model_.state, model_.options);
  EXPECT_EQ(std::pair(streamer.stats().slots, streamer.stats().host_bytes), std::pair(1UL, 96UL));
  EXPECT_ERROR(on_cpu(model_[0]), Error, "is offloaded");
  EXPECT_TRUE(at::equal(streamer.copy_values(1, model_.all()).at(0).second, values(1)));
  model_.run(streamer);

  NamedTensors next = model_.state.all();
  for (size_t index = 0; index < next.size(); ++index) {
    next[index].second = values(index + 7).view(next[index].second.sizes());
  }
  pool_.publish("m", borrow(next));
  streamer.update(pool_.open("m"));
  model_.run(streamer, 7);
  EXPECT_EQ(streamer.detach().message(), "");
  model_.expect_values(0, 5, c10::kCPU, 7);
}

TEST_F(DeviceStreamer, BackwardBringsTheBlocksBackInReverse) {
  model_.options.publish = {pool_, "m"};
  Streamer streamer(model_.state, model_.options);
  at::Tensor flowing = at::ones({1}).set_requires_grad(true);
  for (size_t block = 0; block < 3; ++block) {
    flowing = streamer.run(block, [&] { return ReadsItsWeight::apply(flowing, model_[block]); });
  }
  ReadsItsWeight::seen.clear();
  flowing.backward(ReadsItsWeight::made_on(kGpu));
  EXPECT_THAT(ReadsItsWeight::seen, ::testing::ElementsAre(2, 1, 0));
  EXPECT_ERROR(on_cpu(model_[0]), Error, "is offloaded");
  model_.run(streamer);
}

TEST_F(DeviceStreamer, InitializedTransformedAndAdjacent) {
  const auto on_meta = [] { return values(0).to(c10::kMeta); };
  const ModelState state{
      {{"a.q", on_meta()}, {"a.k", on_meta()}, {"b.q", on_meta()}, {"b.k", on_meta()}}};
  const auto fill = [&](const std::string& block) {
    for (size_t index = 0; index < 4; ++index) {
      const auto& [name, tensor] = state.parameters[index];
      if (name.starts_with(block + '.')) tensor.copy_(values(12 * index));
    }
  };
  Streamer streamer(state, {.blocks = {"a", "b"},
                            .device = kGpu,
                            .init = Initializer{fill},
                            .transform = [](auto&&, const at::Tensor& t) { return t.to(at::kInt); },
                            .adjacent = {{"q", "k"}}});
  streamer.run(1, [&] {
    // Making a view of a CUDA tensor needs CUDA's operators, so the test inspects the storage
    // instead.
    const at::Tensor q = state.parameters[2].second;
    const at::Tensor k = state.parameters[3].second;
    EXPECT_TRUE(k.is_alias_of(q));
    EXPECT_EQ(k.storage_offset(), q.storage_offset() + 12);
    EXPECT_TRUE(at::equal(on_cpu(k), values(36).to(at::kInt)));
  });
}

TEST_F(DeviceStreamer, ShardedOverRanks) {
  Board board;
  on_threads(2, [&](int rank) {
    ThreeBlocks model;
    model.options.group = Group(board, rank, 2, {options_for("tcp")});
    Streamer streamer(model.state, model.options);
    for (int pass = 0; pass < 1 + 2 * rank; ++pass) model.run(streamer);
    EXPECT_EQ(streamer.detach().message(), "");
    model.expect_values(0, 6, c10::kCPU);
  });
}

}  // namespace
}  // namespace towline::test
