#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <towline/storage/memory/registration_cache.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/residency.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

class ResidencyTest : public ::testing::Test {
 protected:
  at::Tensor weight_ = at::arange(12.0).view({3, 4}).t();
  at::Tensor bias_ = at::ones({4});
  NamedTensors tensors_{{"weight", weight_}, {"bias", bias_}};
  Arena slot_ = Arena::pack(tensors_);
  Residency residency_{tensors_, "it is away"};
};

TEST_F(ResidencyTest, TheSameTensorsMoveInAndOut) {
  residency_.evict();
  EXPECT_EQ(weight_.sizes(), (c10::IntArrayRef{4, 3}));
  EXPECT_ERROR(weight_.sum(), c10::Error, "it is away");
  EXPECT_ERROR(bias_.zero_(), c10::Error, "it is away");

  residency_.attach(slot_);
  EXPECT_EQ(weight_.data_ptr(), slot_["weight"].data_ptr());
  EXPECT_EQ(weight_.strides(), (c10::IntArrayRef{1, 4}));
  EXPECT_EQ(weight_.sum().item<double>(), 66);
}

TEST_F(ResidencyTest, AViewCannotOutliveTheSlotsContents) {
  const at::Tensor earlier = weight_[0];
  residency_.attach(slot_);
  const at::Tensor of_slot = weight_[0];
  residency_.evict();
  residency_.attach(slot_);
  EXPECT_ERROR(of_slot.sum(), c10::Error, "it is away");
  EXPECT_EQ(earlier.sum().item<double>(), 12);
}

TEST_F(ResidencyTest, AFailedSwapRollsBack) {
  const void* before = weight_.data_ptr();
  const Arena wrong = Arena::empty({{"weight", at::kFloat, {4, 3}}, {"bias", at::kFloat, {5}}});
  EXPECT_ERROR(residency_.attach(wrong), MismatchError, "'bias' is float32[4], but its slot holds");
  EXPECT_EQ(weight_.data_ptr(), before);
  EXPECT_EQ(weight_.strides(), (c10::IntArrayRef{1, 4}));

  residency_.evict();
  EXPECT_ERROR(residency_.attach(Arena::pack({{"weight", slot_["weight"]}})), NotFoundError,
               "bias");
  EXPECT_ERROR(weight_.sum(), c10::Error, "it is away");
  residency_.attach(slot_);
  EXPECT_EQ(weight_.sum().item<double>(), 66);
}

TEST_F(ResidencyTest, CrossesToMetaAndBack) {
  residency_.forget();
  EXPECT_TRUE(weight_.is_meta());
  EXPECT_TRUE(weight_.mul(2).is_meta());
  residency_.attach(slot_);
  EXPECT_EQ(weight_.mul(2).sum().item<double>(), 132);
}

TEST_F(ResidencyTest, NoticesAnEdit) {
  residency_.attach(slot_);
  EXPECT_EQ(residency_.find_edit(), std::nullopt);
  bias_.add_(1);
  EXPECT_EQ(residency_.find_edit(), "bias");
}

TEST(Borrow, ARegistrationLastsAsLongAsTheTensorsMemory) {
  int made = 0;
  int live = 0;
  RegistrationCache cache(
      [&](Region /*region*/, Access /*access*/, Device* /*device*/) {
        ++made, ++live;
        return std::shared_ptr<void>(&live, [&](void*) { --live; });
      },
      UINT64_MAX);
  const at::Tensor tensor = at::empty({1000});
  const auto use = [&] { cache.acquire(borrow(tensor).memory().spans(), Access::kLocalWrite); };
  use();
  use();
  EXPECT_EQ(made, 1);
  tensor.resize_({100'000});
  EXPECT_EQ(live, 0) << "the old memory was freed";
  use();
  EXPECT_EQ(made, 2);
}

}  // namespace
}  // namespace towline::test
