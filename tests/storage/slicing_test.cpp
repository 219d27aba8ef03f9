// The planner against PyTorch's own slicing, on seeded random shapes and strides.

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

  /// A view of `shape` with its dimensions in any order and perhaps gaps, and the storage that it
  /// is in. No two elements of any such storage are equal.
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

  /// Runs `plan`; and `reference` on a copy of the destination's storage. The storages must agree,
  /// gaps included.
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

  /// Cuts a box in two, again and again, along any dimension. Parts may be empty.
  void cut(const Dims& origin, const Dims& shape, int depth,
           std::vector<std::pair<Dims, Dims>>& parts) {
    if (depth == 0 || shape.empty()) {
      parts.emplace_back(origin, shape);
      return;
    }
    const int64_t dim = below(std::ssize(shape));
    Dims first = shape;
    Dims second = shape;
    Dims second_origin = origin;
    first[dim] = below(shape[dim] + 1);
    second[dim] -= first[dim];
    second_origin[dim] += first[dim];
    cut(origin, first, depth - 1, parts);
    cut(second_origin, second, depth - 1, parts);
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

TEST_F(Slicing, Rows) {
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
    const Plan plan = plan_copy(from.layout(), borrow(into).layout(), Wanted::kDestination,
                                {rows, to, below(2) == 0 ? dim : dim - source.dim()});
    expect_same(plan, from, into, storage, [&](const at::Tensor& expected) {
      expected.index_copy_(dim, at::tensor(to), source.index_select(dim, at::tensor(rows)));
    });
  }
}

TEST_F(Slicing, Shards) {
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    const Dims shape = random_shape(0);
    const at::Tensor whole = random_view(shape).first;
    std::vector<std::pair<Dims, Dims>> parts;
    cut(Dims(shape.size()), shape, static_cast<int>(below(4)), parts);
    NamedTensors held;
    for (const auto& [origin, size] : parts) {
      held.emplace_back(text(held.size()), random_view(size).first.copy_(box(whole, origin, size)));
    }
    const TensorSet from = borrow(held);
    std::vector<Shard> shards;
    shards.reserve(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      shards.push_back({from.layout().entries()[i].view, parts[i].first});
    }

    Dims origin(shape.size());
    Dims size(shape.size());
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      origin[dim] = below(shape[dim] / 2 + 1);
      size[dim] = shape[dim] - origin[dim] - below((shape[dim] - origin[dim]) / 2 + 1);
    }
    const auto [into, storage] = random_view(size);
    expect_same(plan_shards(shards, {borrow(into).layout().entries()[0].view, origin}), from, into,
                storage,
                [&](const at::Tensor& expected) { expected.copy_(box(whole, origin, size)); });
  }
}

}  // namespace
}  // namespace towline::test
