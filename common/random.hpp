#pragma once

#include <unistd.h>

#include <array>
#include <cerrno>

#include <towline/common/codec.hpp>

namespace towline {

/// From the kernel's generator: fit for secrets.
template <Plain T>
T random_value() {
  T value;
  if (::getentropy(&value, sizeof value) != 0) throw_errno(errno, "cannot get random bytes");
  return value;
}

}  // namespace towline
