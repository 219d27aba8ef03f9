// This program is a worker that wants half the columns of every tensor of "w", so that no two runs
// join. For each word on its input it does one thing, and answers with the wall and CPU seconds.
// pool.py drives it.

#include <ctime>
#include <iostream>

#include <towline/engine/pool/pool.hpp>

namespace {

using namespace towline;

template <class Body>
void report(const Body& body) {
  const auto began = Clock::now();
  const std::clock_t cpu = std::clock();
  body();
  std::cout << to_seconds(Clock::now() - began) << ' '
            << static_cast<double>(std::clock() - cpu) / CLOCKS_PER_SEC << '\n'
            << std::flush;
}

void obey(const char* address) {
  const Pool pool(address, {.backend = "tcp"});
  const auto weights = pool.open("w");
  std::vector<Layout::Entry> entries;
  std::array<Recipes, 2> halves;
  for (const auto& [name, view] : weights->layout().entries()) {
    entries.push_back({name, View::contiguous(view.dtype, {view.shape[0], view.shape[1] / 2})});
    for (const int64_t rank : {0, 1})
      halves.at(rank)[name] = {{{name, {Excerpt::Split{1, rank, 2}}}}};
  }
  const TensorSet into = TensorSet::allocate(pack_separately(std::move(entries)));
  const auto plan = [&](int rank) { weights->plan(into.shared_layout(), halves.at(rank)); };
  std::cout << "ready\n" << std::flush;
  for (std::string word; std::cin >> word;) {
    plan(word == "plan" ? 0 : 1);  // The other half's plan replaces the one that is cached.
    if (word == "transfer") {
      report([&] { weights->read(into, halves[1], {}).wait(); });
    } else {
      report([&] { plan(1); });
    }
  }
}

}  // namespace

int main(int count, char** words) try {
  if (count != 2) throw InvalidArgumentError("usage: planning ADDRESS");
  obey(words[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
