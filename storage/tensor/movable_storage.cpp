#include <algorithm>
#include <utility>

#include <towline/storage/memory/checksum.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/storages.hpp>

namespace towline {
namespace {

// Older PyTorch can make a storage refuse access, but has no call that undoes it. An explicit
// instantiation is the one place in which the language lets the private flag be named.
bool& refusal_flag(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* kFlag>
struct RefusalFlag {
  friend bool& refusal_flag(c10::StorageImpl& storage) { return storage.*kFlag; }
};

template struct RefusalFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

MovableStorage::MovableStorage(Region bytes, const Device* device, const std::string& absence)
    : c10::StorageImpl(use_byte_size_t{}, static_cast<int64_t>(bytes.size),
                       c10::DataPtr(nullptr, to_torch(device)), nullptr, /*resizable=*/false),
      bytes_(bytes),
      device_(device) {
  withdraw(absence);
}

void MovableStorage::release_resources() {
  trap_.clear();
  c10::StorageImpl::release_resources();
}

void MovableStorage::move_to(const Span& memory, WriteDetection vigilance,
                             const std::shared_ptr<Stream>& stream) {
  if (!is_ours()) return;
  data_ = memory.data + bytes_.start;
  vigilance_ = vigilance;
  has_record_ = false;
  stream_ = stream;
  refusal_flag(*this) = false;
  trap_.clear();
  set_data_ptr_noswap(pointer_through(memory.owner, data_, device_));
  watch();
  if (!is_followed_) return;
  take_changed_count();
  const std::scoped_lock lock(aliases_mutex_);
  borrowers_.clear();
}

void MovableStorage::withdraw(const std::string& absence) {
  if (!is_ours()) return;
  data_ = nullptr;
  writable_pointer_taken_ = false;
  trap_.clear();
  set_data_ptr_noswap(c10::DataPtr(nullptr, to_torch(device_)));
  release_data_and_set_meta_custom_data_ptr_error_msg_(absence);
}

void MovableStorage::settle_in(const Span& memory) {
  refusal_flag(*this) = false;
  set_data_ptr_noswap(pointer_through(memory.owner, memory.data, device_));
}

bool MovableStorage::take_write() {
  if (!is_ours()) return false;
  if (is_followed_) join_streams();
  if (is_proven_on_device()) {
    const bool was_changed = device_change_.take();
    device_change_.end();
    watch();
    if (!take_changed_count()) return was_changed;
    device_change_.forget();
    return true;
  }
  if (!writable_pointer_taken_) return false;
  watch();
  return vigilance_ != WriteDetection::kProve || checksum(data_) != checksum_before_;
}

bool MovableStorage::differs_from_record(const std::byte* layout) {
  if (bytes_.size == 0) return false;
  const std::byte* data = layout + bytes_.start;
  if (device_ == nullptr) return checksum(data) != checksum_before_;
  return device_change_.differs_from_start({reinterpret_cast<uintptr_t>(data), bytes_.size});
}

void MovableStorage::note_stream(std::shared_ptr<Stream> stream) {
  const std::scoped_lock lock(aliases_mutex_);
  is_followed_ = true;
  add_stream(other_streams_, std::move(stream));
}

void MovableStorage::join_streams() {
  const std::scoped_lock lock(aliases_mutex_);
  for (; stream_ && !other_streams_.empty(); other_streams_.pop_back()) {
    stream_->wait(*other_streams_.back()->mark());
  }
}

void MovableStorage::watch_count(const c10::VariableVersion& count) {
  const std::scoped_lock lock(aliases_mutex_);
  is_followed_ = true;
  std::erase_if(counts_, [](const auto& each) {
    return each.first.unique() && each.first.current_version() == each.second;
  });
  counts_.emplace_back(count, count.current_version());
}

void MovableStorage::lend_to(const at::Tensor& borrower) {
  const std::scoped_lock lock(aliases_mutex_);
  is_followed_ = true;
  std::erase_if(borrowers_, [](const auto& each) { return each.expired(); });
  borrowers_.emplace_back(borrower.getIntrusivePtr());
}

bool MovableStorage::is_lent() {
  if (!is_followed_) return false;
  const std::scoped_lock lock(aliases_mutex_);
  return is_ours() &&
         !std::ranges::all_of(borrowers_, [](const auto& each) { return each.expired(); });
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

void MovableStorage::before_write(c10::StorageImpl* storage) {
  auto& self = static_cast<MovableStorage&>(*storage);  // NOLINT(*-static-cast-downcast)
  self.writable_pointer_taken_ = true;
  if (self.vigilance_ == WriteDetection::kSuspect || self.has_record_) return;
  self.record();
  self.has_record_ = self.vigilance_ == WriteDetection::kRecord;
}

void MovableStorage::record() {
  if (device_ == nullptr) {
    checksum_before_ = checksum(data_);
  } else if (bytes_.size != 0) {
    device_change_.begin({reinterpret_cast<uintptr_t>(data_), bytes_.size}, stream_);
  }
}

void MovableStorage::watch() {
  writable_pointer_taken_ = false;
  trap_.set();
}

void note_borrower(const at::Tensor& borrower) {
  if (MovableStorage* storage = movable_storage_of(borrower)) storage->lend_to(borrower);
}

void watch_alias(const at::Tensor& alias) {
  MovableStorage* storage = movable_storage_of(alias);
  if (storage == nullptr) return;
  const c10::VariableVersion& count = alias.unsafeGetTensorImpl()->version_counter();
  if (count.enabled()) storage->watch_count(count);
}

}  // namespace towline
