#include <ATen/ops/ones.h>

#include <towline/storage/tensor/tensor_state.hpp>
#include <towline/storage/tensor/torch_internals.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

TEST(TorchInternals, AStorageRefusesAccessAndAllowsItAgain) {
  EXPECT_NO_THROW(check_data_access());
}

TEST(TorchInternals, TheCheckNamesTheCauseWhenAccessStaysRefused) {
  const auto does_nothing = [](c10::StorageImpl& /*storage*/) {};
  EXPECT_ERROR(check_data_access(does_nothing), ResourceError, "cannot work with PyTorch ");
  EXPECT_ERROR(check_data_access(does_nothing), ResourceError,
               "cannot be made to allow access again");
}

TEST(TorchInternals, OnlyATensorAndItsViewsShareAVersionCount) {
  const at::Tensor tensor = at::ones({4});
  EXPECT_TRUE(is_same_count(count_of(tensor), count_of(tensor.narrow(0, 1, 2))));
  EXPECT_FALSE(is_same_count(count_of(tensor), count_of(tensor.clone())));
  EXPECT_FALSE(is_same_count(count_of(tensor), count_of(tensor.variable_data())));
}

}  // namespace
}  // namespace towline::test
