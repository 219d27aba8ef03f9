#pragma once

#include <boost/pfr/core.hpp>

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include <towline/common/error.hpp>

// This codec turns messages and stored records into bytes, and back. A message is a struct, and its
// encoding is its fields in order, with no padding. docs/wire.md gives the encoding of each type.
//
// Every layer uses it, on any thread. An Encoder or a Decoder belongs to one thread at a time.

namespace towline {

static_assert(std::endian::native == std::endian::little, "the wire and file formats assume it");

/// A list that has no count, and runs to the end of the message. It must be the last field.
template <class T>
struct Trailing : std::vector<T> {
  using std::vector<T>::vector;
  Trailing(std::vector<T> items) : std::vector<T>(std::move(items)) {}  // NOLINT(*-explicit-*)
};

/// A last field that has no flag. It is absent when the message ends before it.
template <class T>
struct IfPresent : std::optional<T> {
  using std::optional<T>::optional;
};

/// The rest of the message as bytes, with no length. When decoded, it points into the message.
struct TrailingBytes {
  std::string_view bytes;
};

/// A message inside another, encoded as a string.
template <class T>
struct Nested {
  T value;
};

/// A type with a format of its own, such as a layout. In a message it is encoded as a string.
template <class T>
concept SelfEncoding = requires(const T& value, std::string_view bytes) {
  value.serialize();
  T::parse(bytes);
};

namespace codec {

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
inline constexpr bool kIsText =
    std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>;

/// True for an integer, an enum, a union or an array of those, whose bytes are its encoding.
template <class T>
inline constexpr bool kIsRaw =
    !std::is_same_v<T, bool> && (std::is_integral_v<T> || std::is_enum_v<T> || std::is_union_v<T>);
template <class T, size_t kSize>
inline constexpr bool kIsRaw<std::array<T, kSize>> = kIsRaw<T>;

}  // namespace codec

/// Appends values to a message. Most callers need only `encode`.
class Encoder {
 public:
  template <class T>
  Encoder& put(const T& value);

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

/// Reads values from a message, and throws FormatError instead of reading past its end. A
/// `string_view` that it returns points into the message. Most callers need only `decode`.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T get() {
    T value{};
    read(value);
    return value;
  }

  bool empty() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }

 private:
  template <class T>
  void read(T& value);

  template <class... Alternatives>
  void read(std::variant<Alternatives...>& value) {
    const size_t wanted = get<uint8_t>();
    size_t index = 0;
    if (wanted >= sizeof...(Alternatives))
      throw FormatError("the message has a field of an unknown kind");
    ((index++ == wanted ? void(value = get<Alternatives>()) : void()), ...);
  }

  std::string_view take(uint64_t size) {
    if (size > rest_.size()) throw FormatError("the message ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

template <class T>
Encoder& Encoder::put(const T& value) {
  if constexpr (codec::kIsRaw<T>) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, bool>) {
    put<uint8_t>(value ? 1 : 0);
  } else if constexpr (codec::kIsText<T>) {
    put<uint64_t>(value.size());
    bytes_ += value;
  } else if constexpr (std::is_same_v<T, TrailingBytes>) {
    bytes_ += value.bytes;
  } else if constexpr (SelfEncoding<T>) {
    put(value.serialize());
  } else if constexpr (codec::kIs<T, Nested>) {
    put(Encoder().put(value.value).take());
  } else if constexpr (codec::kIs<T, std::vector> || codec::kIs<T, Trailing>) {
    if constexpr (codec::kIs<T, std::vector>) put<uint64_t>(value.size());
    for (const auto& item : value) put(item);
  } else if constexpr (codec::kIs<T, std::optional> || codec::kIs<T, IfPresent>) {
    if constexpr (codec::kIs<T, std::optional>) put(value.has_value());
    if (value) put(*value);
  } else if constexpr (codec::kIs<T, std::variant>) {
    put(static_cast<uint8_t>(value.index()));
    std::visit([this](const auto& alternative) { this->put(alternative); }, value);
  } else {
    static_assert(std::is_class_v<T>, "this type has no encoding; pass text as a string_view");
    boost::pfr::for_each_field(value, [this](const auto& field) { this->put(field); });
  }
  return *this;
}

template <class T>
void Decoder::read(T& value) {
  if constexpr (codec::kIsRaw<T>) {
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
  } else if constexpr (std::is_same_v<T, bool>) {
    value = get<uint8_t>() != 0;
  } else if constexpr (codec::kIsText<T>) {
    value = take(get<uint64_t>());
  } else if constexpr (std::is_same_v<T, TrailingBytes>) {
    value.bytes = take(rest_.size());
  } else if constexpr (SelfEncoding<T>) {
    value = T::parse(get<std::string_view>());
  } else if constexpr (codec::kIs<T, Nested>) {
    Decoder(get<std::string_view>()).read(value.value);
  } else if constexpr (codec::kIs<T, std::vector>) {
    // The count comes from a peer, so the list grows only as items are actually read.
    for (auto left = get<uint64_t>(); left > 0; --left) read(value.emplace_back());
  } else if constexpr (codec::kIs<T, Trailing>) {
    while (!empty()) read(value.emplace_back());
  } else if constexpr (codec::kIs<T, std::optional>) {
    if (get<bool>()) value.emplace(get<typename T::value_type>());
  } else if constexpr (codec::kIs<T, IfPresent>) {
    if (!empty()) value.emplace(get<typename T::value_type>());
  } else {
    boost::pfr::for_each_field(value, [this](auto& field) { this->read(field); });
  }
}

/// Returns the encodings of `values`, end to end.
template <class... T>
std::string encode(const T&... values) {
  Encoder out;
  (out.put(values), ...);
  return out.take();
}

/// Reads a `T` from the start of `bytes`, and ignores whatever follows it. Throws FormatError.
template <class T>
T decode(std::string_view bytes) {
  return Decoder(bytes).get<T>();
}

}  // namespace towline
