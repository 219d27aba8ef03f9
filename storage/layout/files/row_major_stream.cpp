#include <algorithm>

#include <towline/common/wait.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/files/row_major_stream.hpp>

namespace towline {
namespace {

constexpr uint64_t kStreamBytes = 32 * kMiB;
/// A strided tensor is reordered in boxes of this many elements, which also bounds their plans.
constexpr uint64_t kBoxElements = uint64_t{1} << 20U;
constexpr uint64_t kWidestElement = 16;
static_assert(kBoxElements * kWidestElement <= kStreamBytes);

}  // namespace

RowMajorStream::RowMajorStream(const ReadTensors& read, uint64_t nbytes, Sink sink)
    : read_(read),
      sink_(std::move(sink)),
      buffer_(Allocation::create(std::min(nbytes, kStreamBytes))) {}

void RowMajorStream::add(const View& tensor) {
  if (tensor.numel() == 0) return;
  if (tensor.is_contiguous()) {
    add_contiguous(tensor.region());
    return;
  }
  if (tensor.numel() <= kBoxElements) {
    add_strided(tensor);
    return;
  }
  // Cutting along the outermost dimension that can be cut keeps the parts in row-major order.
  const auto dim = static_cast<size_t>(
      std::ranges::find_if(tensor.shape, [](int64_t size) { return size > 1; }) -
      tensor.shape.begin());
  const auto rows = std::max<int64_t>(kBoxElements / (tensor.numel() / tensor.shape[dim]), 1);
  Dims origin(tensor.shape.size());
  for (Dims shape = tensor.shape; origin[dim] < tensor.shape[dim]; origin[dim] += rows) {
    shape[dim] = std::min(rows, tensor.shape[dim] - origin[dim]);
    add(tensor.slice(origin, shape));
  }
}

void RowMajorStream::add_contiguous(Region region) {
  while (region.size > 0) {
    const uint64_t size = std::min(region.size, buffer_.size() - pending_.nbytes());
    pending_.add({region.start, pending_.nbytes(), size});
    region = {region.start + size, region.size - size};
    if (pending_.nbytes() == buffer_.size()) flush();
  }
}

void RowMajorStream::add_strided(const View& box) {
  flush();
  heed_interrupts();
  if (staging_.size() == 0) staging_ = Memory(Allocation::create(buffer_.size()));
  // The source sends the longest runs that it has, and the elements are reordered here.
  View staged = box.compacted();
  staged.offset = 0;
  Plan gather;
  gather.add(box, staged);
  read_(gather, staging_);
  Plan reorder;
  reorder.add(staged, View::contiguous(box.dtype, box.shape));
  copy_now(reorder, staging_, buffer_);
  sink_({buffer_.spans()[0].data, reorder.nbytes()});
}

void RowMajorStream::flush() {
  if (pending_.nbytes() == 0) return;
  heed_interrupts();
  read_(pending_, buffer_);
  sink_({buffer_.spans()[0].data, pending_.nbytes()});
  pending_ = {};
}

}  // namespace towline
