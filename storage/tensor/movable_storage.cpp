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

template <class Storage>
void call_before_write(Storage& storage, [[maybe_unused]] void (*callback)(c10::StorageImpl*)) {
  if constexpr (kSeesEveryWrite<Storage>) {
    if (!storage.has_materializer()) storage.set_materializer(callback);
  }
}

}  // namespace

MovableStorage::MovableStorage(Region bytes, const Device* device, const std::string& absence)
    : c10::StorageImpl(use_byte_size_t{}, static_cast<int64_t>(bytes.size),
                       c10::DataPtr(nullptr, to_torch(device)), nullptr, /*resizable=*/false),
      bytes_(bytes),
      device_(device) {
  withdraw(absence);
}

void MovableStorage::move_to(const Span& memory, Vigilance vigilance) {
  if (!is_ours()) return;
  data_ = memory.data + bytes_.start;
  vigilance_ = vigilance;
  refusal_flag(*this) = false;
  set_data_ptr_noswap(pointer_through(memory.owner, data_, device_));
  take_changed_count();
  watch();
  const std::scoped_lock lock(aliases_mutex_);
  borrowers_.clear();
}

void MovableStorage::withdraw(const std::string& absence) {
  if (!is_ours()) return;
  data_ = nullptr;
  writable_pointer_taken_ = false;
  set_data_ptr_noswap(c10::DataPtr(nullptr, to_torch(device_)));
  release_data_and_set_meta_custom_data_ptr_error_msg_(absence);
}

void MovableStorage::settle_in(const Span& memory) {
  refusal_flag(*this) = false;
  vigilance_ = Vigilance::kSuspect;  // So that a watch which is still set takes no checksum.
  set_data_ptr_noswap(pointer_through(memory.owner, memory.data, device_));
}

bool MovableStorage::take_write() {
  if (!is_ours()) return false;
  if (!hears_of_pointers()) return take_changed_count();
  if (!writable_pointer_taken_) return false;
  watch();
  return vigilance_ == Vigilance::kSuspect || checksum() != checksum_before_;
}

void MovableStorage::watch_count(const c10::VariableVersion& count) {
  const std::scoped_lock lock(aliases_mutex_);
  std::erase_if(counts_, [](const auto& each) {
    return each.first.unique() && each.first.current_version() == each.second;
  });
  counts_.emplace_back(count, count.current_version());
}

void MovableStorage::lend_to(const at::Tensor& borrower) {
  const std::scoped_lock lock(aliases_mutex_);
  std::erase_if(borrowers_, [](const auto& each) { return each.expired(); });
  borrowers_.emplace_back(borrower.getIntrusivePtr());
}

bool MovableStorage::is_lent() {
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

bool MovableStorage::hears_of_pointers() const {
  return kSeesEveryWrite<> && (vigilance_ == Vigilance::kSuspect || device_ == nullptr);
}

uint64_t MovableStorage::checksum() const {
  Checksum sum;
  sum.add({data_, bytes_.size});
  return sum.value();
}

void MovableStorage::before_write(c10::StorageImpl* storage) {
  auto& self = static_cast<MovableStorage&>(*storage);  // NOLINT(*-static-cast-downcast)
  self.writable_pointer_taken_ = true;
  if (self.vigilance_ == Vigilance::kProve) self.checksum_before_ = self.checksum();
}

void MovableStorage::watch() {
  writable_pointer_taken_ = false;
  if (hears_of_pointers()) call_before_write<c10::StorageImpl>(*this, before_write);
}

void note_borrower(const at::Tensor& borrower) {
  if (!is_movable(borrower)) return;
  dynamic_cast<MovableStorage&>(*borrower.storage().unsafeGetStorageImpl()).lend_to(borrower);
}

void watch_alias(const at::Tensor& alias) {
  if (!is_movable(alias)) return;
  const c10::VariableVersion& count = alias.unsafeGetTensorImpl()->version_counter();
  if (!count.enabled()) return;
  dynamic_cast<MovableStorage&>(*alias.storage().unsafeGetStorageImpl()).watch_count(count);
}

}  // namespace towline
