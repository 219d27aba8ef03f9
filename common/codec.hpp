#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include <towline/common/error.hpp>

namespace towline {

static_assert(std::endian::native == std::endian::little, "the wire and file formats assume it");

/// A value whose bytes are its encoding: no padding, and every bit pattern is valid.
template <class T>
concept Plain = std::has_unique_object_representations_v<T> && !std::is_same_v<T, bool> &&
                !std::is_pointer_v<T>;

/// Builds a message of little-endian values and length-prefixed strings.
class Encoder {
 public:
  template <Plain T>
  Encoder& put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  Encoder& put_string(std::string_view value) {
    put<uint64_t>(value.size());
    bytes_ += value;
    return *this;
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Reads what an Encoder wrote. Throws FormatError instead of reading past the end.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <Plain T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view get_string() { return take(get<uint64_t>()); }

  bool empty() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(uint64_t size) {
    if (size > rest_.size()) throw FormatError("the message ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace towline
