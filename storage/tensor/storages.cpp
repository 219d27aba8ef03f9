#include <ATen/MapAllocator.h>
#include <boost/unordered/unordered_flat_map.hpp>
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include <towline/common/error.hpp>
#include <towline/common/prefetch.hpp>
#include <towline/common/recycler.hpp>
#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/storages.hpp>

namespace towline {
namespace {

using Owner = std::shared_ptr<Allocation>;

/// Guards changes to storages, which PyTorch itself does not lock.
struct Registry {
  std::mutex mutex;
  boost::unordered_flat_map<const c10::StorageImpl*, size_t> resize_locks;
  std::unordered_map<c10::DeleterFnPtr, bool> is_libshm;

  Registry() {
    // A fork takes the newer lock first, and this one is held around calls to the recycler.
    recycler();
    const auto unlock = [] { get().mutex.unlock(); };
    ::pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
  }

  /// Never destroyed: transfers may end while the process exits.
  static Registry& get() {
    static auto* const kRegistry = new Registry;
    return *kRegistry;
  }
};

bool is_shared_or_pinned(const c10::Storage& storage, const c10::DataPtr& pointer) {
  const c10::Allocator* ordinary = c10::GetDefaultCPUAllocator();
  if (pointer.get_deleter() == ordinary->raw_deleter()) return false;
  if (storage.allocator() != nullptr && storage.allocator() != ordinary) return true;
  if (at::MapAllocator::fromDataPtr(pointer) != nullptr ||
      at::RefcountedMapAllocator::fromDataPtr(pointer) != nullptr) {
    return true;
  }
  // The "file_system" sharing strategy lives in a library that only Python loads.
  const auto [known, added] = Registry::get().is_libshm.emplace(pointer.get_deleter(), false);
  if (Dl_info home{}; added && ::dladdr(reinterpret_cast<void*>(known->first), &home) != 0) {
    known->second = std::string_view(home.dli_fname).ends_with("libshm.so");
  }
  return known->second;
}

// Owners are recycled so that they lie together. The heap would put each in the slack beside some
// tensor, and a borrow would then miss the TLB twice more for each.
using OwnerAllocator = std::pmr::polymorphic_allocator<>;

void drop_owner(void* context) {
  OwnerAllocator(recycler()).delete_object(static_cast<Owner*>(context));
}

/// Under the registry's lock.
Owner owner_of(const c10::Storage& storage) {
  const c10::DataPtr& pointer = storage.mutable_data_ptr();
  if (const Owner* owner = pointer.cast_context<Owner>(drop_owner)) return *owner;
  void* data = pointer.get();
  if (const Device* device = to_device(pointer.device())) {
    return cuda::adopt(device->ordinal(), {reinterpret_cast<uintptr_t>(data), storage.nbytes()},
                       std::make_shared<c10::Storage>(storage));
  }
  if (is_shared_or_pinned(storage, pointer)) {
    return std::make_shared<Allocation>(data, storage.nbytes(),
                                        std::make_shared<c10::Storage>(storage));
  }
  const auto original = std::make_shared<c10::DataPtr>();
  auto owner = make_recycled<Allocation>(data, storage.nbytes(), original);
  *original = storage.set_data_ptr(pointer_through(owner, data));
  return owner;
}

}  // namespace

c10::DataPtr pointer_through(const Owner& owner, void* data, const Device* device) {
  return {data, OwnerAllocator(recycler()).new_object<Owner>(owner), drop_owner, to_torch(device)};
}

std::shared_ptr<Allocation> ResizeLock::add(const c10::Storage& storage) {
  c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  if (impl->resizable() || registry.resize_locks.contains(impl)) {
    storages_.push_back(storage.getWeakStorageImpl());
    ++registry.resize_locks[impl];
    impl->set_resizable(false);
  }
  return owner_of(storage);
}

ResizeLock::~ResizeLock() {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  for (size_t index = 0; index < storages_.size(); ++index) {
    if (const size_t ahead = index + kPrefetchLead; ahead < storages_.size()) {
      prefetch(storages_[ahead]._unsafe_get_target());
    }
    // A weak reference keeps the object in place. Taking a strong one could need Python's lock.
    const auto weak = std::move(storages_[index]);
    c10::StorageImpl* impl = weak._unsafe_get_target();
    const auto found = registry.resize_locks.find(impl);
    if (--found->second > 0) continue;
    registry.resize_locks.erase(found);
    if (impl->allocator() != nullptr) impl->set_resizable(true);
  }
}

}  // namespace towline
