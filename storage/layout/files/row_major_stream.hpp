#pragma once

#include <towline/storage/layout/files/checkpoint_writer.hpp>

namespace towline {

/// Turns tensors of any size and strides into their row-major bytes, end to end, through buffers of
/// a fixed size. Small tensors are read together. `write_checkpoint` uses one to fill its files, on
/// its caller's thread only.
class RowMajorStream {
 public:
  using Sink = std::function<void(std::span<const std::byte>)>;

  /// `read` must outlive the stream. `nbytes` is the most bytes that will be added.
  RowMajorStream(const ReadTensors& read, uint64_t nbytes, Sink sink);

  void add(const View& tensor);
  /// Gives the sink all that has been added.
  void flush();

 private:
  void add_contiguous(Region region);
  void add_strided(const View& box);

  const ReadTensors& read_;
  const Sink sink_;
  const Memory buffer_;
  /// Holds a box of a strided tensor in the order of its source. It is made on first use.
  Memory staging_;
  /// The copies into `buffer_` that have been added but not yet read.
  Plan pending_;
};

}  // namespace towline
