#include <ATen/ops/full.h>

#include <iostream>

#include <towline/engine/pool/node.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/reload/reloader.hpp>
#include <towline/storage/tensor/arena.hpp>

int main() try {
  const towline::PoolNode node;
  const towline::Pool pool(node.address());
  pool.publish("m", towline::Arena::pack({{"w", at::full({1000}, 1, at::kByte)}}));

  const at::Tensor weight = at::full({1000}, 0, at::kByte);
  const towline::ModelState model{{{"w", weight}}};
  towline::Reloader(model).reload(*pool.open("m"), model);
  std::cout << weight.sum().item<int64_t>() << " bytes landed\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
