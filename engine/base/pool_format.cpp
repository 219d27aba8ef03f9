#include <iomanip>

#include <towline/engine/base/pool_format.hpp>

namespace towline::pooling {

void check_version(int ours, int theirs) {
  if (ours == theirs) return;
  throw MismatchError("one side's pool protocol is version ", ours, " and the other's is ", theirs,
                      " (run the same Towline on both)");
}

Encoder versioned() {
  Encoder out;
  out.put(kFormat);
  return out;
}

Decoder past_version(std::string_view bytes) {
  Decoder in(bytes);
  check_version(kFormat, in.get<uint8_t>());
  return in;
}

Decoder past_stored_version(std::string_view bytes) {
  return bytes.starts_with('\2') ? Decoder(bytes.substr(1)) : past_version(bytes);
}

std::string hex(uint64_t number) {
  return text(std::hex, std::setfill('0'), std::setw(16), number);
}

}  // namespace towline::pooling
