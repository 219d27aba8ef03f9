#pragma once

#include <unistd.h>

#include <cerrno>
#include <type_traits>

#include <towline/common/error.hpp>

namespace towline {

/// Returns random bytes from the kernel's generator, which are fit for secrets. Every layer takes
/// its ids and nonces from here, on any thread.
template <class T>
  requires std::has_unique_object_representations_v<T>
T random_value() {
  T value;
  if (::getentropy(&value, sizeof value) != 0) throw_errno(errno, "cannot get random bytes");
  return value;
}

}  // namespace towline
