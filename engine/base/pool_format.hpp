#pragma once

#include <towline/common/codec.hpp>

// The pool and the store run on the same nodes, so they share one protocol version and these
// helpers. Their clients and services call them from any thread.

namespace towline::pooling {

/// The protocol version. It changes whenever older builds would misread a request or a value in the
/// directory.
inline constexpr uint8_t kFormat = 3;

/// Throws MismatchError, with both numbers, unless they are equal.
void check_version(int ours, int theirs);

/// The first field of every request to a node.
struct FormatHeader {
  uint8_t format = kFormat;

  void check() const { check_version(kFormat, format); }
};

/// Writes a number for a key or a grant's name, as sixteen digits that sort as the numbers do.
std::string hex(uint64_t number);

/// Returns a hash of `bytes` that is the same in every process and build.
uint64_t digest_of(std::string_view bytes);

}  // namespace towline::pooling
