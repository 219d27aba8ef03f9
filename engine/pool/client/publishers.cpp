#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/engine/pool/client/publishers.hpp>

namespace towline::pooling {
namespace {

TensorSet as_tensor(std::string_view bytes) {
  TensorSet tensor = TensorSet::of_bytes(Memory(Allocation::create(bytes.size())));
  std::ranges::copy(std::as_bytes(std::span(bytes)), tensor.bytes("").begin());
  return tensor;
}

std::string_view as_text(const TensorSet& tensor) {
  const std::span bytes = tensor.bytes("");
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

std::vector<std::string> Publishers::gather(std::string_view bytes) const {
  if (group_ == nullptr) return {std::string(bytes)};
  std::vector<std::string> gathered;
  for (const TensorSet& each : group_->gather(as_tensor(bytes), 0))
    gathered.emplace_back(as_text(each));
  return gathered;
}

std::string Publishers::broadcast(std::string_view bytes) const {
  if (group_ == nullptr) return std::string(bytes);
  const TensorSet size = as_tensor(encode<uint64_t>(bytes.size()));
  group_->broadcast(size, 0);
  const TensorSet told =
      rank() == 0
          ? as_tensor(bytes)
          : TensorSet::of_bytes(Memory(Allocation::create(decode<uint64_t>(as_text(size)))));
  group_->broadcast(told, 0);
  return std::string(as_text(told));
}

bool Publishers::any(bool holds) const {
  const std::vector<std::string> all = gather(encode(holds));
  return decode<bool>(broadcast(encode(std::ranges::find(all, encode(true)) != all.end())));
}

void Publishers::barrier() const {
  if (group_ != nullptr) group_->barrier();
}

}  // namespace towline::pooling
