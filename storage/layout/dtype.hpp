#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace towline {

/// An element type, named as PyTorch names it.
class DType {
 public:
  /// The default type is uint8.
  DType() = default;

  /// `name` is spelled without "torch.", as in "bfloat16". Throws when there is no such type.
  static DType named(std::string_view name);
  static std::optional<DType> find(std::string_view name);
  static std::optional<DType> from_safetensors(std::string_view name);
  /// Throws FormatError for an id that this build does not know.
  static DType from_id(uint8_t id);

  /// Returns the number that stands for this type on the wire.
  uint8_t id() const { return id_; }
  std::string_view name() const;
  /// Returns an empty name if the safetensors format lacks this type.
  std::string_view safetensors_name() const;
  /// Returns the bytes in one element.
  uint64_t size() const;

  bool operator==(const DType&) const = default;

 private:
  explicit DType(uint8_t id) : id_(id) {}

  uint8_t id_ = 0;
};

}  // namespace towline
