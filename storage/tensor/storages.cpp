#include <ATen/MapAllocator.h>
#include <ATen/ops/record_stream_ops.h>
#include <boost/unordered/unordered_flat_map.hpp>
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>
#include <pthread.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <thread>
#include <unordered_map>

#include <towline/common/background.hpp>
#include <towline/common/error.hpp>
#include <towline/common/prefetch.hpp>
#include <towline/common/recycler.hpp>
#include <towline/storage/cuda/cuda.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/movable_storage.hpp>
#include <towline/storage/tensor/storages.hpp>

namespace towline {
namespace {

using Owner = std::shared_ptr<Allocation>;

/// The process's record of locked storages. Its mutex also guards changes to storages, which
/// PyTorch itself does not lock.
struct StorageRegistry {
  struct ResizeLockCount {
    size_t count = 0;
    bool was_resizable = false;
    /// The number of the locks that were made by `process`, the last process to add any.
    size_t own_count = 0;
    ProcessMark process = {};
  };

  std::mutex mutex;
  boost::unordered_flat_map<const c10::StorageImpl*, ResizeLockCount> resize_locks;
  std::unordered_map<c10::DeleterFnPtr, bool> is_libshm;

  StorageRegistry() {
    // The recycler is made first. A fork takes the newer lock first, and this registry's lock is
    // held around calls to the recycler.
    recycler();
    const auto unlock = [] { get().mutex.unlock(); };
    ::pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
  }

  /// The registry is never destroyed, because transfers may end while the process exits.
  static StorageRegistry& get() {
    static auto* const kRegistry = new StorageRegistry;
    return *kRegistry;
  }
};

/// The "file_system" sharing strategy lives in a library that only Python loads. The caller holds
/// the registry's lock.
bool is_from_libshm(const c10::DataPtr& pointer) {
  const auto [known, added] =
      StorageRegistry::get().is_libshm.emplace(pointer.get_deleter(), false);
  if (Dl_info library{}; added && ::dladdr(reinterpret_cast<void*>(known->first), &library) != 0) {
    known->second = std::string_view(library.dli_fname).ends_with("libshm.so");
  }
  return known->second;
}

const at::MapAllocator* find_mapping(const c10::DataPtr& pointer) {
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(pointer);
  return mapping != nullptr ? mapping : at::RefcountedMapAllocator::fromDataPtr(pointer);
}

bool is_shared_or_pinned(const c10::Storage& storage, const c10::DataPtr& pointer) {
  const c10::Allocator* ordinary = c10::GetDefaultCPUAllocator();
  if (pointer.get_deleter() == ordinary->raw_deleter()) return false;
  if (storage.allocator() != nullptr && storage.allocator() != ordinary) return true;
  return find_mapping(pointer) != nullptr || is_from_libshm(pointer);
}

// Owners are recycled so that they lie together. The heap would put each in the slack beside some
// tensor, and a borrow would then miss the TLB twice more for each.
using OwnerAllocator = std::pmr::polymorphic_allocator<>;

void drop_owner(void* context) {
  OwnerAllocator(recycler()).delete_object(static_cast<Owner*>(context));
}

/// An owner, and the streams that must finish with its memory before the owner is dropped.
struct OwnerInUse {
  Owner owner;
  std::vector<std::shared_ptr<Stream>> streams = {};
  Marks ends = {};

  /// Marks the end of each stream's work. Returns false while a stream is capturing a graph, and so
  /// cannot be marked. A device that has failed needs no mark, since it has no work left.
  bool mark_ends() {
    std::erase_if(streams, [&](const auto& stream) {
      return attempt([&] { ends.push_back(stream->mark()); }).code() != Code::kInvalidArgument;
    });
    return streams.empty();
  }
};

void drop_owner_in_use(void* context) {
  auto* used = static_cast<OwnerInUse*>(context);
  used->mark_ends();
  const auto wait_and_drop = [used] {
    while (!used->mark_ends()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    static_cast<void>(attempt([&] { await(used->ends); }));
    delete used;
  };
  if (!attempt([&] { run_in_background(wait_and_drop); }).ok()) wait_and_drop();
}

/// Returns the Allocation behind a storage, and makes one if need be. The caller holds the
/// registry's lock.
Owner owner_of(const c10::Storage& storage) {
  const c10::DataPtr& pointer = storage.mutable_data_ptr();
  if (const Owner* owner = pointer.cast_context<Owner>(drop_owner)) return *owner;
  if (const auto* used = pointer.cast_context<OwnerInUse>(drop_owner_in_use)) return used->owner;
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

/// Makes a storage keep its owner, even after it lets go of its memory, until `stream` has done the
/// work queued on it by then. The thread that drops the storage does not wait. Returns false, and
/// does nothing, unless the storage's pointer came from `pointer_through`.
bool keep_for_stream(const c10::Storage& storage, c10::Stream stream) {
  const std::scoped_lock lock(StorageRegistry::get().mutex);
  c10::DataPtr& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (const Owner* owner = pointer.cast_context<Owner>(drop_owner)) {
    pointer = {pointer.get(), new OwnerInUse{*owner}, drop_owner_in_use, pointer.device()};
  }
  auto* used = pointer.cast_context<OwnerInUse>(drop_owner_in_use);
  if (used != nullptr) add_stream(used->streams, to_stream(stream));
  return used != nullptr;
}

void record_any_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  if (tensor.is_cuda() && stream.device().is_cuda() && tensor.has_storage()) {
    if (MovableStorage* movable = movable_storage_of(tensor)) {
      return movable->note_stream(to_stream(stream));
    }
    if (keep_for_stream(tensor.storage(), stream)) return;
  }
  const c10::DispatchKeySet rest(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  at::_ops::record_stream::redispatch(keys & rest, tensor, stream);
}

}  // namespace

bool is_shared_memory(const c10::Storage& storage) {
  if (storage.unsafeGetStorageImpl()->received_cuda()) return true;
  const std::scoped_lock lock(StorageRegistry::get().mutex);
  const c10::DataPtr& pointer = storage.data_ptr();
  const at::MapAllocator* mapping = find_mapping(pointer);
  if (mapping == nullptr) return is_from_libshm(pointer);
  return (mapping->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM)) != 0;
}

c10::DataPtr pointer_through(const Owner& owner, void* data, const Device* device) {
  return {data, OwnerAllocator(recycler()).new_object<Owner>(owner), drop_owner, to_torch(device)};
}

void hook_record_stream() {
  // Every call passes the BackendSelect key on its way to a backend, and PyTorch has no kernel
  // there for this operator. The library is never destroyed, since that would undo the
  // registration.
  [[maybe_unused]] static const torch::Library* const kRegistration = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                       c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
    library->impl("record_stream", TORCH_FN(record_any_stream));
    return library;
  }();
}

void add_stream(std::vector<std::shared_ptr<Stream>>& streams, std::shared_ptr<Stream> stream) {
  const auto is_same = [&](const auto& each) {
    return each->handle() == stream->handle() && &each->device() == &stream->device();
  };
  if (std::ranges::none_of(streams, is_same)) streams.push_back(std::move(stream));
}

std::shared_ptr<Allocation> ResizeLock::add(const c10::Storage& storage) {
  c10::StorageImpl* impl = storage.unsafeGetStorageImpl();
  StorageRegistry& registry = StorageRegistry::get();
  const std::scoped_lock lock(registry.mutex);
  StorageRegistry::ResizeLockCount& locks = registry.resize_locks[impl];
  storages_.push_back(storage.getWeakStorageImpl());
  ++locks.count;
  if (locks.process.inherited()) {
    locks.process = {};
    locks.own_count = 0;
  }
  if (!process_.inherited()) ++locks.own_count;
  locks.was_resizable = locks.was_resizable || impl->resizable();
  impl->set_resizable(false);
  return owner_of(storage);
}

bool ResizeLock::is_locked(const c10::Storage& storage) {
  StorageRegistry& registry = StorageRegistry::get();
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.resize_locks.find(storage.unsafeGetStorageImpl());
  return found != registry.resize_locks.end() && found->second.own_count > 0 &&
         !found->second.process.inherited();
}

ResizeLock::~ResizeLock() {
  StorageRegistry& registry = StorageRegistry::get();
  const std::scoped_lock lock(registry.mutex);
  for (size_t index = 0; index < storages_.size(); ++index) {
    if (const size_t ahead = index + kPrefetchLead; ahead < storages_.size()) {
      prefetch(storages_[ahead]._unsafe_get_target());
    }
    // A weak reference keeps the object in place. Taking a strong reference could need Python's
    // lock.
    const auto weak = std::move(storages_[index]);
    c10::StorageImpl* impl = weak._unsafe_get_target();
    const auto found = registry.resize_locks.find(impl);
    if (!process_.inherited()) --found->second.own_count;
    if (--found->second.count > 0) continue;
    if (found->second.was_resizable && impl->allocator() != nullptr) impl->set_resizable(true);
    registry.resize_locks.erase(found);
  }
}

}  // namespace towline
