#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/tensor/device_write_detector.hpp>

namespace towline {

DeviceWriteDetector::~DeviceWriteDetector() {
  if (summed_) static_cast<void>(attempt([&] { summed_->wait(); }));
}

void DeviceWriteDetector::begin(Region bytes, std::shared_ptr<Stream> stream) {
  const std::scoped_lock lock(mutex_);
  compare();
  if (!pinned_) pinned_ = Allocation::create(sizeof(Checksums), Location::pinned(stream->device()));
  if (summed_) stream->wait(*summed_);  // A forgotten checksum may still be on another stream.
  cuda::queue_checksum(bytes, checksums().before, *stream);
  summed_ = stream->mark();
  const std::shared_ptr<Stream> writer = stream->device().current_stream();
  if (writer->handle() != stream->handle()) writer->wait(*summed_);
  bytes_ = bytes;
  stream_ = std::move(stream);
}

bool DeviceWriteDetector::differs_from_start(Region bytes) {
  const std::scoped_lock lock(mutex_);
  cuda::queue_checksum(bytes, checksums().after, *stream_);
  summed_ = stream_->mark();
  summed_->wait();
  return checksums().before != checksums().after;
}

void DeviceWriteDetector::end() {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Stream> stream = std::exchange(stream_, nullptr);
  if (!stream) return;
  cuda::queue_checksum(bytes_, checksums().after, *stream);
  summed_ = stream->mark();
  is_pending_ = true;
}

bool DeviceWriteDetector::take() {
  const std::scoped_lock lock(mutex_);
  compare();
  return std::exchange(has_changed_, false);
}

void DeviceWriteDetector::forget() {
  const std::scoped_lock lock(mutex_);
  is_pending_ = false;
}

void DeviceWriteDetector::compare() {
  if (!std::exchange(is_pending_, false)) return;
  summed_->wait();
  has_changed_ |= checksums().before != checksums().after;
}

}  // namespace towline
