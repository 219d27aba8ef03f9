#pragma once

#include <c10/core/StorageImpl.h>

#if !__has_include(<c10/core/StorageMaterializer.h>)
#include <c10/core/impl/COWDeleter.h>
#endif

namespace towline {

using TrapCallback = void (*)(c10::StorageImpl*);

/// A WriteTrap has PyTorch call back when a storage is next asked for a writable pointer, before
/// the pointer is given out. It calls back once for each `set`. There is one implementation for a
/// PyTorch that has materializers, and one for older releases.
///
/// Each MovableStorage owns a trap, which it sets and clears under the streamer's lock. The
/// callback runs on whichever thread asks for the pointer.
#if __has_include(<c10/core/StorageMaterializer.h>)

class MaterializerTrap {
 public:
  MaterializerTrap(c10::StorageImpl& storage, TrapCallback callback)
      : storage_(storage), callback_(callback) {}

  void set() {
    if (!storage_.has_materializer()) storage_.set_materializer(callback_);
  }
  /// Disarms the trap. Call it when the storage is about to get another pointer.
  void clear() { storage_.clear_materializer(); }

 private:
  c10::StorageImpl& storage_;
  const TrapCallback callback_;
};

using WriteTrap = MaterializerTrap;

#else

// Older PyTorch has no such callback, but it asks a storage's allocator for a copy when the storage
// is copy-on-write and shared. So this trap acts as that allocator, and as the other sharer. The
// "copy" that it returns is the storage's own pointer.
class CopyOnWriteTrap final : c10::Allocator {
 public:
  CopyOnWriteTrap(c10::StorageImpl& storage, TrapCallback callback)
      : storage_(storage), callback_(callback) {}

  void set() {
    if (storage_.allocator() == this) return;
    sharers_->increment_refcount();
    void* data = storage_._mutable_data_ptr_no_checks().get();
    own_ = storage_.set_data_ptr(
        {data, sharers_.get(), c10::impl::cow::cow_deleter, storage_.device()});
    storage_.set_allocator(this);
  }
  /// Disarms the trap. Call it when the storage is about to get another pointer.
  void clear() {
    if (storage_.allocator() == this) storage_.set_allocator(nullptr);
    own_.clear();
  }

 private:
  using Sharers = c10::impl::cow::COWDeleterContext;

  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK(size == storage_.nbytes() && storage_.allocator() == this,
                "an offloaded weight's storage has no allocator");
    // PyTorch has dropped the storage's share. The storage gets its own pointer back before the
    // callback, which may throw, or take long while other threads use the storage.
    c10::DataPtr& pointer = storage_._mutable_data_ptr_no_checks();
    static_cast<void>(pointer.release_context());
    storage_.set_allocator(nullptr);
    storage_.set_data_ptr_noswap(std::move(own_));
    callback_(&storage_);
    return std::move(pointer);
  }
  /// Refuses `_lazy_clone`, which calls this first. A clone would mistake the trap for an ordinary
  /// allocator.
  bool is_simple_data_ptr(const c10::DataPtr& /*pointer*/) const override {
    TORCH_CHECK(false, "an offloaded weight cannot be cloned lazily");
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*size*/) const override {}

  c10::StorageImpl& storage_;
  const TrapCallback callback_;
  c10::DataPtr own_;
  const std::unique_ptr<Sharers, c10::DeleterFnPtr> sharers_{
      new Sharers({nullptr, c10::detail::deleteNothing}), c10::impl::cow::cow_deleter};
};

using WriteTrap = CopyOnWriteTrap;

#endif

}  // namespace towline
