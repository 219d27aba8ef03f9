#pragma once

#include <optional>

#include <towline/storage/layout/adjacent.hpp>
#include <towline/storage/layout/tensor_set.hpp>
#include <towline/storage/tensor/devices.hpp>

namespace towline {

/// Named tensors in one allocation, so that one registration serves them all. See `pack_layout` for
/// where each lies. Copies share the memory, and each tensor keeps it alive.
class Arena {
 public:
  struct Spec {
    std::string name;
    c10::ScalarType dtype;
    Dims shape;
  };

  // In these three, `adjacent` holds patterns for `find_adjacent`.

  /// A copy of `tensors`: by default, on the device that they are on.
  static Arena pack(const NamedTensors& tensors, std::optional<Location> location = {},
                    const Adjacent& adjacent = {});
  /// Packs `tensors`, then points each of them into the arena, so that they keep their identity.
  static Arena adopt(const NamedTensors& tensors, std::optional<Location> location = {},
                     const Adjacent& adjacent = {});
  /// Zeroed row-major tensors. Ordinary host memory is only taken as it is written.
  static Arena empty(const std::vector<Spec>& specs, Location location = {},
                     const Adjacent& adjacent = {});

  /// Views of tensors that are already in one allocation, as a pull or a load gives them. They
  /// must have been packed with these `lists` adjacent.
  explicit Arena(TensorSet tensors, const Adjacent& lists = {});

  /// In the order given.
  const NamedTensors& tensors() const { return views_; }
  /// Throws NotFoundError.
  const at::Tensor& operator[](std::string_view name) const;

  /// Padding included.
  uint64_t nbytes() const { return set_.memory().size(); }
  /// The addresses to register: one region, or none when there are no bytes.
  std::vector<Region> regions() const;

  /// So that an arena can be passed wherever the transport takes tensors.
  operator TensorSet() const { return set_; }  // NOLINT(google-explicit-constructor)

 private:
  TensorSet set_;
  NamedTensors views_;
};

/// `tensors`, with any lazy conjugate or negation replaced by a copy that has it applied.
NamedTensors resolved(NamedTensors tensors);

}  // namespace towline
