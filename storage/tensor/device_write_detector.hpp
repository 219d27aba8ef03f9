#pragma once

#include <mutex>

#include <towline/storage/cuda/queue_checksum.hpp>

namespace towline {

/// Finds out whether a GPU's bytes change between two points in a stream. The GPU takes the
/// checksums, and the answer is asked for much later, so that the host can run ahead. Any thread
/// may call it.
class DeviceWriteDetector {
 public:
  DeviceWriteDetector() = default;
  DeviceWriteDetector(const DeviceWriteDetector&) = delete;
  DeviceWriteDetector& operator=(const DeviceWriteDetector&) = delete;
  ~DeviceWriteDetector();

  /// The work that this thread gives its current stream from now on comes after the first point.
  void begin(Region bytes, std::shared_ptr<Stream> stream);
  /// Whether `bytes` now differ from what `begin` found. It waits for the GPU. They must be as many
  /// as those, and equally aligned. Call it only between `begin` and `end`.
  bool differs_from_start(Region bytes);
  /// Does nothing without a `begin`.
  void end();
  /// Whether the bytes changed before an `end` that has not been asked about. It waits for that.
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
  /// Only between `begin` and `end`.
  std::shared_ptr<Stream> stream_;
  /// Comes after the last write to `pinned_`.
  std::shared_ptr<const Mark> summed_;
  bool is_pending_ = false;
  bool has_changed_ = false;
};

}  // namespace towline
