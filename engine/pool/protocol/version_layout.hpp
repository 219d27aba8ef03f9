#pragma once

#include <functional>

#include <towline/storage/layout/checkpoint.hpp>

// A version that was published from a checkpoint has attachments: the checkpoint's stem, metadata
// and small files. They follow the tensors as further entries of the layout, so nodes hold and
// replicate them as they do any bytes. The version's record says how many entries are tensors.
//
// Publishers, and nodes that serve a checkpoint, write attachments with CheckpointImage. Readers
// find them with VersionLayout. Both types work on the caller's thread.

namespace towline::pooling {

/// Presents a checkpoint as the bytes of a version.
class CheckpointImage {
 public:
  /// Reads the checkpoint's configuration and tokenizer files, but no tensors.
  explicit CheckpointImage(Checkpoint checkpoint);

  /// The layout lists the tensors, and then the attachments.
  const Layout& layout() const { return layout_; }
  uint64_t tensors() const { return checkpoint_.layout().entries().size(); }

  /// Reads `part` of the version to the start of `into`, which is one span of host memory.
  void read(Region part, const Memory& into, Progress* progress = nullptr) const;

 private:
  Checkpoint checkpoint_;
  /// These are the attachments' bytes, which follow the tensors.
  std::string tail_;
  Layout layout_;
};

/// Splits a version's layout into the tensors, which readers see, and the attachments.
struct VersionLayout {
  /// Returns the bytes of a part of the version.
  using ReadRegion = std::function<std::string(Region)>;

  /// Throws FormatError unless the entries after the first `tensors` can be attachments.
  static VersionLayout of(Layout whole, uint64_t tensors);

  // These three return what the methods of the same names in `Checkpoint` did for the publisher.
  // They throw FormatError for what no checkpoint could hold.
  std::string stem() const;
  std::map<std::string, std::string> metadata(const ReadRegion& fetch) const;
  std::map<std::string, std::string> files(const ReadRegion& fetch) const;

  std::shared_ptr<const Layout> tensors;
  std::map<std::string, Region> attachments;
};

}  // namespace towline::pooling
