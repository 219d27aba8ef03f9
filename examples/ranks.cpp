// This program is one rank of a group, whose ranks can be any mix of it and ranks.py:
//
//   torchrun --nproc-per-node 3 --no-python build/dev/bin/ranks

#include <ATen/ops/full.h>

#include <iostream>

#include <towline/engine/launch.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>

int main() try {
  const towline::Group group = towline::join_launched_group();
  const at::Tensor mine = at::full({group.rank() + 1}, group.rank(), at::kFloat);
  const at::Tensor total = at::full({1}, group.rank(), at::kLong);
  int64_t gathered = 0;
  group.run([&] {  // An exception in here reaches every rank.
    for (const towline::TensorSet& part : group.all_gather(towline::borrow(mine))) {
      gathered += towline::Arena(part)[""].numel();
    }
    group.all_reduce(towline::borrow(total));
  });
  std::cout << towline::text("rank ", group.rank(), ": gathered ", gathered, " values, sum ",
                             total.item<int64_t>(), '\n');
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
