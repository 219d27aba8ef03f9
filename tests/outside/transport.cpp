#include <algorithm>
#include <iostream>

#include <towline/transport/agent.hpp>

int main() try {
  const auto allocate = [] {
    return towline::TensorSet::of_bytes(towline::Memory(towline::Allocation::create(1000)));
  };
  const towline::TensorSet source = allocate();
  const towline::TensorSet copy = allocate();
  std::ranges::fill(source.bytes(""), std::byte{7});

  const towline::Agent owner;
  const towline::Grant grant = owner.expose("w", source);
  towline::Agent().connect(owner.address()).read("w", copy).wait();
  std::cout << std::ranges::count(copy.bytes(""), std::byte{7}) << " bytes landed\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
