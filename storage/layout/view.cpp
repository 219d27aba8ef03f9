#include <algorithm>
#include <numeric>

#include <towline/common/error.hpp>
#include <towline/storage/layout/view.hpp>

namespace towline {
namespace {

constexpr size_t kMaxRank = 64;
// This limit is far above any memory, and low enough that adding a few such values cannot overflow.
constexpr int64_t kMaxBytes = int64_t{1} << 60;

}  // namespace

std::string format_dims(const Dims& dims) {
  std::string out;
  for (const int64_t dim : dims) out += text(out.empty() ? "" : ", ", dim);
  return text('[', out, ']');
}

size_t checked_dim(int64_t dim, const Dims& shape) {
  const int64_t rank = std::ssize(shape);
  if (dim < -rank || dim >= rank) {
    throw MismatchError("its shape ", format_dims(shape), " has no dim ", dim);
  }
  return dim < 0 ? dim + rank : dim;
}

View View::contiguous(DType dtype, Dims shape, uint64_t offset) {
  const size_t rank = shape.size();
  View view{dtype, std::move(shape), Dims(rank), offset};
  view.validate();
  int64_t stride = 1;
  for (size_t dim = rank; dim-- > 0;) {
    view.strides[dim] = stride;
    stride *= std::max<int64_t>(view.shape[dim], 1);
  }
  return view;
}

void View::validate() const {
  if (shape.size() > kMaxRank || strides.size() != shape.size()) {
    throw InvalidArgumentError("a tensor has at most ", kMaxRank, " dimensions and a stride for ",
                               "each, not ", shape.size(), " and ", strides.size());
  }
  const auto element = static_cast<double>(dtype.size());
  double bytes = element;
  auto reach = static_cast<double>(offset);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] < 0 || strides[dim] < 0) {
      throw InvalidArgumentError("the shape ", format_dims(shape), " has a negative ",
                                 shape[dim] < 0 ? "size" : "stride");
    }
    const auto size = static_cast<double>(std::max<int64_t>(shape[dim], 1));
    bytes *= size;
    reach += size * static_cast<double>(strides[dim]) * element;
  }
  if (std::max(bytes, reach) > static_cast<double>(kMaxBytes)) {
    throw InvalidArgumentError("the shape ", format_dims(shape), " is too large to address");
  }
}

uint64_t View::numel() const {
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<uint64_t>());
}

Region View::region() const {
  uint64_t elements = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 0) return {offset, 0};
    elements += (shape[dim] - 1) * strides[dim];
  }
  return {offset, elements * dtype.size()};
}

bool View::is_contiguous() const {
  if (numel() == 0) return true;
  int64_t expected = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] > 1 && strides[dim] != expected) return false;
    expected *= shape[dim];
  }
  return true;
}

bool View::is_dense() const { return is_contiguous() || compacted() == *this; }

bool View::may_overlap_itself() const {
  if (is_contiguous()) return false;
  int64_t reach = 1;
  for (const size_t dim : memory_order()) {
    if (strides[dim] < reach) return true;
    reach += (shape[dim] - 1) * strides[dim];
  }
  return false;
}

View View::compacted() const {
  View compact = *this;
  int64_t stride = 1;
  for (const size_t dim : memory_order()) {
    compact.strides[dim] = stride;
    stride *= shape[dim];
  }
  return compact;
}

View View::slice(const Dims& origin, Dims part_shape) const {
  View part{dtype, std::move(part_shape), strides, offset};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    part.offset += origin[dim] * strides[dim] * dtype.size();
  }
  return part;
}

std::vector<size_t> View::memory_order() const {
  if (numel() == 0) return {};
  std::vector<size_t> order;
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] > 1 && strides[dim] > 0) order.push_back(dim);
  }
  std::ranges::stable_sort(order, {}, [&](size_t dim) { return strides[dim]; });
  return order;
}

}  // namespace towline
