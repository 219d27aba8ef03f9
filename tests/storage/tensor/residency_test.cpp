#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <towline/storage/memory/registration_cache.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/placement.hpp>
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
  Memory memory_ = TensorSet(slot_).memory();
  Residency residency_{tensors_, TensorSet(slot_).layout(), {}, nullptr, "it is away"};
};

TEST_F(ResidencyTest, TheSameTensorsMoveInAndOut) {
  EXPECT_EQ(weight_.sizes(), (c10::IntArrayRef{4, 3}));
  EXPECT_ERROR(weight_.sum(), c10::Error, "it is away");
  EXPECT_ERROR(bias_.zero_(), c10::Error, "it is away");

  residency_.attach(memory_);
  EXPECT_EQ(weight_.const_data_ptr(), slot_["weight"].data_ptr());
  EXPECT_EQ(weight_.strides(), (c10::IntArrayRef{1, 4}));
  EXPECT_EQ(weight_.sum().item<double>(), 66);
}

TEST_F(ResidencyTest, AViewFollowsItsTensorAndHoldsNoSlot) {
  std::weak_ptr<Allocation> first;
  {
    const Memory other = TensorSet(slot_).packed().memory();
    first = other.spans()[0].owner;
    residency_.attach(other);
  }
  const at::Tensor view = weight_[0];
  residency_.evict();
  EXPECT_TRUE(first.expired());
  EXPECT_ERROR(view.sum(), c10::Error, "it is away");
  residency_.attach(memory_);
  EXPECT_EQ(view.sum().item<double>(), 12);
}

TEST_F(ResidencyTest, AFailedRebindChangesNothing) {
  residency_.attach(memory_);
  const TensorSet partial = Arena::pack({{"weight", slot_["weight"]}});
  EXPECT_ERROR(rebind(tensors_, partial.layout(), place(partial)), NotFoundError, "bias");
  EXPECT_EQ(weight_.const_data_ptr(), slot_["weight"].data_ptr());
  EXPECT_ERROR(residency_.attach(partial.memory()), InvalidArgumentError, "need one span");
}

TEST_F(ResidencyTest, CrossesToMetaAndBack) {
  rebind_to_meta(tensors_);
  EXPECT_TRUE(weight_.is_meta());
  EXPECT_TRUE(weight_.mul(2).is_meta());
  EXPECT_TRUE(residency_.tensors().empty());
  rebind(tensors_, TensorSet(slot_).layout(), place(slot_));
  EXPECT_EQ(weight_.mul(2).sum().item<double>(), 132);
}

TEST_F(ResidencyTest, NoticesEachEditOnce) {
  for (const WriteDetection detection :
       {WriteDetection::kWritablePointer, WriteDetection::kChangedBytes}) {
    residency_.attach(memory_, detection);
    EXPECT_GT(bias_.sum().item<double>(), 0);
    EXPECT_EQ(residency_.take_edit(), std::nullopt);
    bias_.add_(1);
    EXPECT_EQ(residency_.take_edit(), "bias");
    EXPECT_EQ(residency_.take_edit(), std::nullopt);
  }
}

TEST_F(ResidencyTest, NoticesAWriteThatNoVersionCounts) {
  residency_.attach(memory_, WriteDetection::kChangedBytes);
  ASSERT_NE(bias_.mutable_data_ptr(), nullptr);
  EXPECT_EQ(residency_.take_edit(), std::nullopt) << "nothing was written";
  *bias_.mutable_data_ptr<float>() = 5;
  EXPECT_EQ(residency_.take_edit(), "bias");

  residency_.attach(memory_, WriteDetection::kWritablePointer);
  ASSERT_NE(weight_.mutable_data_ptr(), nullptr);
  EXPECT_EQ(residency_.take_edit(), "weight");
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
