// work_requests prepared|planned READS
//
// Reads 8,192 scattered pages over verbs that many times, with one prepared plan or planning each
// read anew, and prints how many work requests that took. It is for counting instructions on the
// null host.

#include <iostream>

#include "scattered_pages.hpp"

int main(int count, char** words) try {
  using namespace towline;
  const std::string_view mode = count == 3 ? words[1] : "";
  if (mode != "prepared" && mode != "planned") {
    throw InvalidArgumentError("usage: work_requests prepared|planned READS");
  }
  const bench::ScatteredPages pages("null", 8192, 1);
  const Prepared prepared = pages.prepare();
  for (int reads = std::stoi(words[2]); reads > 0; --reads) {
    (mode == "prepared" ? prepared.run() : pages.read()).wait();
  }
  std::cout << pages.work_requests() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "work_requests: " << error.what() << '\n';
  return 1;
}
