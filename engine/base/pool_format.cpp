#include <iomanip>

#include <towline/engine/base/pool_format.hpp>

namespace towline::pooling {

void check_version(int ours, int theirs) {
  if (ours == theirs) return;
  throw MismatchError("one side's pool protocol is version ", ours, " and the other's is ", theirs,
                      " (run the same Towline on both)");
}

std::string hex(uint64_t number) {
  return text(std::hex, std::setfill('0'), std::setw(16), number);
}

}  // namespace towline::pooling
