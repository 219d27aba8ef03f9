#pragma once

#include <towline/engine/pool/client/assembly.hpp>
#include <towline/storage/layout/tensor_set.hpp>

namespace towline::pooling {

/// Keeps the parts of a version from when the publisher gives them until the version has a layout.
/// `publish_parts` uses a store on its caller's thread.
///
/// A store lists its tensors in offsets of its own. Each of its buffers begins at a multiple of
/// `kBufferSpacing`, so that a plan from those offsets can be split by buffer.
class PartStore {
 public:
  static constexpr uint64_t kBufferSpacing = uint64_t{1} << 40U;

  virtual ~PartStore() = default;

  /// Takes the values of some tensors, which the caller may change as soon as this returns. Throws
  /// InvalidArgumentError for a name that has been given before.
  void add(const TensorSet& part, const Positions& positions);
  /// Lists the tensors that have been added, and forgets them.
  ShardManifest take_manifest();

  /// Splits a plan from the store's offsets into one from each buffer's.
  static std::map<uint64_t, Plan> split_by_buffer(const Plan& plan);

 protected:
  /// Stores each of these entries of `from` in row-major order, and returns their offsets.
  virtual std::vector<uint64_t> store(std::span<const Layout::Entry* const> entries,
                                      const Memory& from) = 0;

 private:
  std::vector<Layout::Entry> entries_;
  std::set<std::string> names_;
  Positions positions_;
};

}  // namespace towline::pooling
