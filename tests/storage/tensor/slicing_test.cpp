// These tests compare the planner with PyTorch's own slicing, on seeded random shapes and strides.

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include <towline/storage/layout/planner.hpp>
#include <towline/storage/tensor/borrow.hpp>

#include "support/dice.hpp"
#include "support/expect.hpp"

namespace towline::test {
namespace {

class Slicing : public ::testing::Test, protected Dice {
 protected:
  static constexpr int kRounds = 1500;

  Dims random_shape(int64_t least_rank) {
    Dims shape(least_rank + below(5 - least_rank));
    for (int64_t& size : shape) size = below(20) == 0 ? 0 : 1 + below(6);
    return shape;
  }

  /// Returns a view of `shape`, with its dimensions in any order and perhaps with gaps, and the
  /// storage that holds it. No two elements of any such storage are equal.
  std::pair<at::Tensor, at::Tensor> random_view(const Dims& shape) {
    Dims strides(shape.size());
    int64_t reach = below(4) == 0 ? 2 : 1;
    for (const int64_t dim : shuffled(std::ssize(shape))) {
      strides[dim] = reach;
      reach *= std::max<int64_t>(shape[dim], 1) + (below(3) == 0 ? below(3) : 0);
    }
    const int64_t offset = below(5);
    const at::Tensor storage = at::arange(next_, next_ + reach + offset, at::kInt);
    next_ += storage.numel();
    return {storage.as_strided(shape, strides, offset), storage};
  }

  /// Runs `plan`, and runs `reference` on a copy of the destination's storage. The two storages
  /// must agree, gaps included.
  template <class Reference>
  static void expect_same(const Plan& plan, const TensorSet& from, const at::Tensor& into,
                          const at::Tensor& storage, Reference reference) {
    const at::Tensor expected = storage.clone();
    reference(expected.as_strided(into.sizes(), into.strides(), into.storage_offset()));
    Plan::Cursor cursor(plan);
    copy_pieces(cursor, from.memory(), borrow(into).memory());
    ASSERT_TRUE(storage.equal(expected)) << into.sizes() << " with strides " << into.strides();
  }

  static at::Tensor box(at::Tensor tensor, const Dims& origin, at::IntArrayRef shape) {
    for (int64_t dim = 0; dim < std::ssize(origin); ++dim) {
      tensor = tensor.narrow(dim, origin[dim], shape[dim]);
    }
    return tensor;
  }

 private:
  int64_t next_ = 0;
};

TEST_F(Slicing, WholeTensors) {
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    const Dims shape = random_shape(0);
    at::Tensor source = random_view(shape).first;
    if (source.numel() > 0 && !shape.empty() && below(4) == 0) {
      source = source.narrow(below(source.dim()), 0, 1).expand(shape);
    }
    const auto [into, storage] = random_view(shape);
    const TensorSet from = borrow(source);
    expect_same(plan_copy(from.layout(), borrow(into).layout()), from, into, storage,
                [&](const at::Tensor& expected) { expected.copy_(source); });
  }
}

TEST_F(Slicing, RowSelection) {
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    Dims shape = random_shape(1);
    const int64_t dim = below(std::ssize(shape));
    const auto [into, storage] = random_view(shape);
    Dims to = shuffled(shape[dim]);
    to.resize(below(shape[dim] + 1));
    shape[dim] = 1 + below(8);
    const at::Tensor source = random_view(shape).first;
    Dims rows(to.size());
    for (int64_t& row : rows) row = below(shape[dim]);

    const TensorSet from = borrow(source);
    const Plan plan = plan_copy(from.layout(), borrow(into).layout(), TensorsOf::kDestination,
                                {rows, to, below(2) == 0 ? dim : dim - source.dim()});
    expect_same(plan, from, into, storage, [&](const at::Tensor& expected) {
      expected.index_copy_(dim, at::tensor(to), source.index_select(dim, at::tensor(rows)));
    });
  }
}

TEST_F(Slicing, Shards) {
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    const Dims shape = random_shape(1);
    const at::Tensor whole = random_view(shape).first;
    Recipe recipe{.dim = below(std::ssize(shape))};
    NamedTensors held;
    for (int64_t start = 0, left = 1 + below(4); left > 0; --left) {
      const int64_t rest = shape[recipe.dim] - start;
      const at::Tensor part = whole.narrow(recipe.dim, start, left == 1 ? rest : below(rest + 1));
      held.emplace_back(text(held.size()), random_view(part.sizes().vec()).first.copy_(part));
      recipe.parts.push_back({held.back().first});
      start += part.size(recipe.dim);
    }
    const TensorSet from = borrow(held);

    Dims origin(shape.size());
    Dims size(shape.size());
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      origin[dim] = below(shape[dim] / 2 + 1);
      size[dim] = shape[dim] - origin[dim] - below((shape[dim] - origin[dim]) / 2 + 1);
    }
    const auto [into, storage] = random_view(size);
    recipe.position = {origin, shape};
    expect_same(plan_reshard(from.layout(), borrow(into).layout(), {{"", recipe}}), from, into,
                storage,
                [&](const at::Tensor& expected) { expected.copy_(box(whole, origin, size)); });
  }
}

}  // namespace
}  // namespace towline::test
