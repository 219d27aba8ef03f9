#pragma once

#include <mutex>

#include <towline/storage/cuda/queue_checksum.hpp>

namespace towline {

/// Finds out whether a GPU's bytes change between two points in a stream. The GPU computes a
/// checksum at each point, and the answer is asked for much later, so that the host can run ahead.
///
/// Each MovableStorage owns a detector. It calls `begin` on whichever thread asks PyTorch for a
/// writable pointer, and the rest under the streamer's lock, so the detector has a lock of its own.
class DeviceWriteDetector {
 public:
  ~DeviceWriteDetector();

  /// Queues the first checksum on `stream`. Work that this thread queues on its current stream from
  /// now on comes after that checksum.
  void begin(Region bytes, std::shared_ptr<Stream> stream);
  /// Returns true if `bytes` now differ from the bytes that `begin` found, and waits for the GPU to
  /// tell. Both regions must have the same size and alignment. Call it only between `begin` and
  /// `end`.
  bool differs_from_start(Region bytes);
  /// Queues the second checksum. Does nothing unless `begin` was called.
  void end();
  /// Returns true if the bytes changed before an `end` whose answer has not been taken yet. It
  /// waits for that `end`'s checksum.
  bool take();
  /// Drops the answer for the latest `end`.
  void forget();

 private:
  struct Checksums {
    cuda::Sums before;
    cuda::Sums after;
  };

  Checksums& checksums() const { return *reinterpret_cast<Checksums*>(pinned_->data()); }
  void compare();

  std::mutex mutex_;
  std::shared_ptr<Allocation> pinned_;
  Region bytes_;
  /// The stream of the checksums. It is set only between `begin` and `end`.
  std::shared_ptr<Stream> stream_;
  /// A mark that comes after the GPU's last write to `pinned_`.
  std::shared_ptr<const Mark> summed_;
  bool is_pending_ = false;
  bool has_changed_ = false;
};

}  // namespace towline
