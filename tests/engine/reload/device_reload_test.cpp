// Tests of reloads on the stand-in driver, whose streams are asynchronous. A kernel that reads the
// weights stands in for compute.

#include <ATen/ops/equal.h>

#include <future>

#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/reload/load_into.hpp>
#include <towline/engine/reload/reloader.hpp>
#include <towline/storage/tensor/borrow.hpp>

#include "support/backend_test.hpp"
#include "support/device_values.hpp"

namespace towline::test {
namespace {

class DeviceReload : public TorchDeviceTest, public ::testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    TorchDeviceTest::SetUp();
    if (IsSkipped() || HasFailure()) return;
    model_.parameters = Arena::pack(tensors_of(0), test_location()).tensors();
  }

  /// In version `v`, layer `i` holds `values(100 * v + i)`.
  static NamedTensors tensors_of(int64_t version) {
    NamedTensors tensors;
    for (int64_t layer = 0; layer < 3; ++layer)
      tensors.emplace_back(text("h.", layer, ".w"), values(100 * version + layer));
    return tensors;
  }

  std::shared_ptr<const Weights> publish(int64_t version) const {
    return pool_.open("m", pool_.publish("m", borrow(tensors_of(version))).version);
  }

  void expect_layers(const Dims& versions) const {
    for (int64_t layer = 0; layer < 3; ++layer) {
      EXPECT_TRUE(
          at::equal(on_cpu(model_.parameters[layer].second), values(100 * versions[layer] + layer)))
          << layer;
    }
  }

  /// Queues a kernel that waits for `go`, and then notes the first number of each layer.
  void launch_pass(const Stream& stream, const Event& go, Dims& seen) const {
    std::vector<const void*> addresses;
    for (const auto& [name, tensor] : model_.parameters)
      addresses.push_back(tensor.const_data_ptr());
    driver_controls().launch(stream.handle(), [addresses, go, &seen] {
      go.wait();
      for (const void* address : addresses)
        seen.push_back(*reinterpret_cast<int64_t*>(driver_controls().resolve(address, 8)));
    });
  }

  ModelState model_;
  const PoolNode node_{options_for("tcp")};
  const Pool pool_{node_.address(), options_for("tcp")};
};

TEST_P(DeviceReload, ChangesGoFromOneGpuToAnotherAndAnEditIsMended) {
  Reloader reloader(model_, {.staged = GetParam()});
  const NamedTensors wanted = tensors_of(1);
  const TensorSet trainer = borrow(wanted).packed(test_location());
  const auto update = [&] {
    borrow(wanted).copy_to(trainer);
    const uint64_t before = pool_.agent().stats().bytes_written;
    reloader.reload(*pool_.open("m", pool_.publish("m", trainer, {.delta = true}).version), model_);
    for (size_t layer = 0; layer < wanted.size(); ++layer) {
      EXPECT_TRUE(at::equal(on_cpu(model_.parameters[layer].second), wanted[layer].second))
          << layer;
    }
    return std::pair(pool_.agent().stats().bytes_written - before,
                     reloader.progress().bytes_loaded);
  };
  const uint64_t layer_bytes = wanted[0].second.nbytes();
  EXPECT_EQ(update(), std::pair(3 * layer_bytes, 3 * layer_bytes));

  wanted[1].second.view(-1)[7] += 1;
  const uint64_t one_change = ChangeBlock{.region = {}, .codes = "?"}.wire_size();
  EXPECT_EQ(update(), std::pair(uint64_t{0}, one_change));

  borrow(values(5)).copy_to(borrow(model_.parameters[2].second));
  wanted[0].second.view(-1)[0] -= 1;
  EXPECT_EQ(update(), std::pair(uint64_t{0}, one_change + layer_bytes));
}

TEST_P(DeviceReload, ALayerThatHasNotChangedIsSkippedOnlyUnderTheSameTransform) {
  Reloader reloader(model_, {.staged = GetParam()});
  const auto layers_run = [&](int64_t added, uint64_t key) {
    std::atomic<int> calls = 0;
    const auto add = [&](const std::string& /*layer*/, NamedTensors arrived) {
      ++calls;
      for (auto& [name, tensor] : arrived) tensor = on_cpu(tensor).add(added);
      return arrived;
    };
    const VersionInfo info = pool_.publish("m", borrow(tensors_of(0)), {.delta = true});
    reloader.reload(*pool_.open("m", info.version), model_,
                    {.transform = add, .transform_key = key});
    EXPECT_TRUE(at::equal(on_cpu(model_.parameters[1].second), values(1).add(added)));
    return calls.load();
  };
  EXPECT_EQ(layers_run(1, 0), 3);
  EXPECT_EQ(layers_run(2, 0), 3);
  EXPECT_EQ(layers_run(3, 1), 3);
  EXPECT_EQ(layers_run(3, 1), 0);
  EXPECT_EQ(layers_run(4, 2), 3);
}

TEST_P(DeviceReload, ItWaitsForAPassThatTheDeviceIsStillRunning) {
  Reloader reloader(model_, {.staged = GetParam()});
  const auto weights = publish(1);
  const auto serving = test_device()->make_stream();
  const Event go;
  Dims seen;
  use_stream_(serving->handle());
  reloader.run([&] { launch_pass(*serving, go, seen); });

  auto reloading = std::async(std::launch::async, [&] { reloader.reload(*weights, model_); });
  EXPECT_EQ(reloading.wait_for(300ms), std::future_status::timeout);
  go.set();
  reloader.run([&] { launch_pass(*serving, go, seen); });
  reloading.get();
  reloader.run([&] { launch_pass(*serving, go, seen); });
  serving->mark()->wait();
  use_stream_(nullptr);
  EXPECT_THAT(seen, ::testing::AnyOf(Dims{0, 1, 2, 100, 101, 102, 100, 101, 102},
                                     Dims{0, 1, 2, 0, 1, 2, 100, 101, 102}));
  EXPECT_EQ(reloader.progress().bytes_loaded, 3 * 96);
  EXPECT_EQ(reloader.progress().peak_bytes_held, GetParam() ? 3 * 96 : 0);
}

TEST_P(DeviceReload, AFailureIsReportedAndResumed) {
  const bool staged = GetParam();
  Reloader reloader(model_, {.staged = staged});
  reloader.reload(*publish(1), model_);
  std::vector<std::string> transformed;
  LoadOptions how;
  how.transform = [&](const std::string& layer, const NamedTensors& arrived) {
    EXPECT_EQ(arrived[0].second.device(), kGpu);
    transformed.push_back(layer);
    if (transformed.size() == 2) throw ResourceError("out of luck");
    return NamedTensors();
  };
  const auto weights = publish(2);
  EXPECT_ERROR(reloader.reload(*weights, model_, how), ResourceError, "out of luck");
  expect_layers({staged ? 1 : 2, 1, 1});
  EXPECT_EQ(attempt([&] { reloader.run([] {}); }).message(),
            staged ? ""
                   : "the model is half reloaded, with version 2 in 'h.0', version 1 in 'h.1' to "
                     "'h.2' (reload again to resume)");
  reloader.reload(*weights, model_, how);
  EXPECT_EQ(transformed.size(), staged ? 5 : 4);
  EXPECT_EQ(reloader.version(), 2);
  reloader.run([&] { expect_layers({2, 2, 2}); });
}

TEST_P(DeviceReload, TensorsOnMetaAreLoadedWhereTheOthersAre) {
  const Pool listening(node_.address(), Agent(options_for("tcp")));
  publish(1);
  model_.parameters[1].second = values(9).to(c10::kMeta);
  load_into(*listening.open("m"), model_, {.fan_out = GetParam()});
  EXPECT_EQ(model_.parameters[1].second.device(), kGpu);
  expect_layers({1, 1, 1});
}

INSTANTIATE_TEST_SUITE_P(, DeviceReload, ::testing::Bool(), [](const auto& instance) {
  return instance.param ? "staged" : "in_place";
});

}  // namespace
}  // namespace towline::test
