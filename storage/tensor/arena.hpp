#pragma once

#include <optional>

#include <towline/storage/layout/adjacent.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/tensor/devices.hpp>

namespace towline {

/// Named tensors in one allocation, so that one registration serves them all. `pack_layout` decides
/// where each tensor lies. Copies of an arena share its memory, and each tensor keeps the memory
/// alive.
class Arena {
 public:
  struct Spec {
    std::string name;
    c10::ScalarType dtype;
    Dims shape;
  };

  // In the next three functions, `adjacent` holds patterns for `find_adjacent`.

  /// Copies `tensors` into a new arena, which by default is on the tensors' own device.
  static Arena pack(const NamedTensors& tensors, std::optional<Location> location = {},
                    const Adjacent& adjacent = {});
  /// Packs `tensors`, then points each of them into the arena, so that they keep their identity.
  static Arena adopt(const NamedTensors& tensors, std::optional<Location> location = {},
                     const Adjacent& adjacent = {});
  /// Makes an arena of zeroed row-major tensors. Ordinary host memory is committed only as it is
  /// written.
  static Arena empty(const std::vector<Spec>& specs, Location location = {},
                     const Adjacent& adjacent = {});

  /// Makes views of tensors that are already in one allocation, such as a pull or a load gives. The
  /// tensors must have been packed with the same `lists` adjacent.
  explicit Arena(TensorSet tensors, const Adjacent& lists = {});

  /// Returns the tensors, in the order that they were given.
  const NamedTensors& tensors() const { return views_; }
  /// Returns the tensor of that name, or throws NotFoundError.
  const at::Tensor& operator[](std::string_view name) const;

  /// Returns the arena's size, including padding.
  uint64_t nbytes() const { return set_.memory().size(); }
  /// Returns the addresses to register. There is one region, or none when the arena has no bytes.
  std::vector<Region> regions() const;

  /// This conversion lets an arena be passed wherever the transport takes tensors.
  operator TensorSet() const { return set_; }  // NOLINT(google-explicit-constructor)

 private:
  TensorSet set_;
  NamedTensors views_;
};

/// Returns `tensors`, with each lazy conjugate or negation replaced by a copy that has it applied.
NamedTensors resolved(NamedTensors tensors);

}  // namespace towline
