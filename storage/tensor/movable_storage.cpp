#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include <towline/storage/memory/checksum.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/storages.hpp>
#include <towline/storage/tensor/tensor_state.hpp>
#include <towline/storage/tensor/torch_internals.hpp>

namespace towline {
namespace {

/// During `call_read_only`, this lists the storages whose traps must be set again afterwards.
thread_local std::vector<c10::intrusive_ptr<MovableStorage>>* read_storages = nullptr;

}  // namespace

MovableStorage::MovableStorage(Region bytes, const Device* device, const std::string& evicted_error)
    : c10::StorageImpl(use_byte_size_t{}, static_cast<int64_t>(bytes.size),
                       c10::DataPtr(nullptr, to_torch(device)), nullptr, /*resizable=*/false),
      bytes_(bytes),
      device_(device) {
  [[maybe_unused]] static const bool kChecked = (check_data_access(), true);
  evict(evicted_error);
}

void MovableStorage::release_resources() {
  trap_.clear();
  c10::StorageImpl::release_resources();
}

void MovableStorage::move_to(const Span& memory, WriteDetection detection,
                             const std::shared_ptr<Stream>& stream) {
  if (!is_managed()) return;
  data_ = memory.data + bytes_.start;
  detection_ = detection;
  has_baseline_ = false;
  stream_ = stream;
  allow_data_access(*this);
  trap_.clear();
  set_data_ptr_noswap(pointer_through(memory.owner, data_, device_));
  watch();
  if (!has_aliases_) return;
  take_changed_count();
  const std::scoped_lock lock(aliases_mutex_);
  external_views_.clear();
}

void MovableStorage::evict(const std::string& evicted_error) {
  if (!is_managed()) return;
  data_ = nullptr;
  writable_pointer_taken_ = false;
  trap_.clear();
  set_data_ptr_noswap(c10::DataPtr(nullptr, to_torch(device_)));
  release_data_and_set_meta_custom_data_ptr_error_msg_(evicted_error);
}

void MovableStorage::make_permanent(const Span& memory) {
  allow_data_access(*this);
  set_data_ptr_noswap(pointer_through(memory.owner, memory.data, device_));
}

bool MovableStorage::take_write() {
  if (!is_managed()) return false;
  if (has_aliases_) join_streams();
  if (detection_ == WriteDetection::kChangedBytes && device_ != nullptr) {
    const bool was_changed = device_writes_.take();
    device_writes_.end();
    watch();
    if (!take_changed_count()) return was_changed;
    device_writes_.forget();
    return true;
  }
  if (!writable_pointer_taken_) return false;
  watch();
  return detection_ != WriteDetection::kChangedBytes || checksum(data_) != baseline_;
}

bool MovableStorage::differs_from_baseline(const std::byte* layout) {
  if (bytes_.size == 0) return false;
  const std::byte* data = layout + bytes_.start;
  if (device_ == nullptr) return checksum(data) != baseline_;
  return device_writes_.differs_from_start({reinterpret_cast<uintptr_t>(data), bytes_.size});
}

void MovableStorage::note_stream(std::shared_ptr<Stream> stream) {
  const std::scoped_lock lock(aliases_mutex_);
  has_aliases_ = true;
  add_stream(other_streams_, std::move(stream));
}

void MovableStorage::join_streams() {
  const std::scoped_lock lock(aliases_mutex_);
  for (; stream_ && !other_streams_.empty(); other_streams_.pop_back()) {
    stream_->follow(*other_streams_.back());
  }
}

void MovableStorage::watch_count(const c10::VariableVersion& count) {
  const std::scoped_lock lock(aliases_mutex_);
  has_aliases_ = true;
  std::erase_if(counts_, [](const auto& each) {
    return each.first.unique() && each.first.current_version() == each.second;
  });
  counts_.emplace_back(count, count.current_version());
}

void MovableStorage::add_external_view(const at::Tensor& view) {
  const std::scoped_lock lock(aliases_mutex_);
  has_aliases_ = true;
  std::erase_if(external_views_, [](const auto& each) { return each.expired(); });
  external_views_.emplace_back(view.getIntrusivePtr());
}

bool MovableStorage::has_external_view() {
  if (!has_aliases_) return false;
  const std::scoped_lock lock(aliases_mutex_);
  return is_managed() &&
         !std::ranges::all_of(external_views_, [](const auto& each) { return each.expired(); });
}

bool MovableStorage::take_changed_count() {
  const std::scoped_lock lock(aliases_mutex_);
  bool has_changed = false;
  for (auto& [count, seen] : counts_) {
    const uint32_t now = count.current_version();
    has_changed |= std::exchange(seen, now) != now;
  }
  return has_changed;
}

uint64_t MovableStorage::checksum(const std::byte* data) const {
  Checksum sum;
  sum.add({data, bytes_.size});
  return sum.value();
}

void MovableStorage::call_read_only(const std::function<void()>& call) {
  std::vector<c10::intrusive_ptr<MovableStorage>> storages;
  auto* outer = std::exchange(read_storages, &storages);
  const auto set_traps = c10::make_scope_exit([&] {
    read_storages = outer;
    for (const auto& each : storages) {
      if (each->data_ != nullptr && each->is_managed()) each->trap_.set();
    }
  });
  call();
}

void MovableStorage::before_write(c10::StorageImpl* storage) {
  auto& self = static_cast<MovableStorage&>(*storage);  // NOLINT(*-static-cast-downcast)
  if (read_storages != nullptr) {
    read_storages->push_back(c10::intrusive_ptr<MovableStorage>::reclaim_copy(&self));
    return;
  }
  self.writable_pointer_taken_ = true;
  if (self.detection_ == WriteDetection::kWritablePointer || self.has_baseline_) return;
  self.take_baseline();
  self.has_baseline_ = self.detection_ == WriteDetection::kPointerWithBaseline;
}

void MovableStorage::take_baseline() {
  if (device_ == nullptr) {
    baseline_ = checksum(data_);
  } else if (bytes_.size != 0) {
    device_writes_.begin({reinterpret_cast<uintptr_t>(data_), bytes_.size}, stream_);
  }
}

void MovableStorage::watch() {
  writable_pointer_taken_ = false;
  trap_.set();
}

void note_external_view(const at::Tensor& view) {
  if (MovableStorage* storage = movable_storage_of(view)) storage->add_external_view(view);
}

void watch_alias(const at::Tensor& alias) {
  MovableStorage* storage = movable_storage_of(alias);
  if (storage != nullptr && count_of(alias).enabled()) storage->watch_count(count_of(alias));
}

}  // namespace towline
