#include <iomanip>

#include <towline/engine/base/pool_format.hpp>
#include <towline/storage/memory/checksum.hpp>

namespace towline::pooling {

void check_version(int ours, int theirs) {
  if (ours == theirs) return;
  throw MismatchError("one side's pool protocol is version ", ours, " and the other's is ", theirs,
                      " (run the same Towline on both)");
}

uint64_t digest_of(std::string_view bytes) {
  Checksum sum;
  sum.add(std::as_bytes(std::span(bytes)));
  return sum.value();
}

std::string hex(uint64_t number) {
  return text(std::hex, std::setfill('0'), std::setw(16), number);
}

}  // namespace towline::pooling
