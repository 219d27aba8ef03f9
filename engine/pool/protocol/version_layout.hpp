#pragma once

#include <functional>

#include <towline/storage/layout/checkpoint.hpp>

// A version that was published from a checkpoint has its attachments after its tensors, as further
// entries of its layout. Nodes hold and replicate them as they do any bytes. The version's record
// says how many entries are tensors.

namespace towline::pooling {

/// A checkpoint as the bytes of a version.
class CheckpointImage {
 public:
  /// Reads the checkpoint's configuration and tokenizer files, but no tensors.
  explicit CheckpointImage(Checkpoint checkpoint);

  /// The tensors, and then the attachments.
  const Layout& layout() const { return layout_; }
  uint64_t tensors() const { return checkpoint_.layout().entries().size(); }

  /// Reads `part` of the version to the start of `into`, which is one span of host memory.
  void read(Region part, const Memory& into, Progress* progress = nullptr) const;

 private:
  Checkpoint checkpoint_;
  /// The bytes that follow the tensors.
  std::string tail_;
  Layout layout_;
};

/// A version's layout as its readers use it.
struct VersionLayout {
  /// Returns the bytes of a part of the version.
  using ReadRegion = std::function<std::string(Region)>;

  /// Throws FormatError unless the entries after the first `tensors` can be attachments.
  static VersionLayout of(Layout whole, uint64_t tensors);

  // These three are as in `Checkpoint`. They throw FormatError for what no checkpoint could hold.
  std::string stem() const;
  std::map<std::string, std::string> metadata(const ReadRegion& fetch) const;
  std::map<std::string, std::string> files(const ReadRegion& fetch) const;

  std::shared_ptr<const Layout> tensors;
  std::map<std::string, Region> attachments;
};

}  // namespace towline::pooling
