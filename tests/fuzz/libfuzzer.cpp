// Runs a target under libFuzzer. The last argument is the corpus folder, which gets the seeds.

#include <filesystem>
#include <fstream>

#include "fuzz/target.hpp"

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" int LLVMFuzzerInitialize(const int* count, char*** words) {
  const std::filesystem::path corpus = (*words)[*count - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : towline::fuzz::seeds()) {
    std::ofstream(corpus / towline::text("seed-", ++number), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  towline::fuzz::exercise({data, size});
  return 0;
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
