#include "simulated/address_space.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

#include <towline/common/codec.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/allocation.hpp>

namespace towline::test::address_space {
namespace {

struct Handle {
  int32_t process;
  int32_t file;
  /// The block lies at these offsets in the file. No part of the file is used twice.
  Region offsets;
};

struct Space {
  static Space& get() {
    static auto* const kSpace = new Space;
    return *kSpace;
  }

  struct Entry {
    Found found;
    Region offsets;
  };

  const Descriptor file{::memfd_create("device", MFD_CLOEXEC)};
  std::mutex mutex;
  uint64_t file_size = 0;
  uint64_t last_id = 0;
  std::map<uint64_t, Entry> by_end;
};

std::shared_ptr<std::byte> map(int file, Region offsets, int protection) {
  void* base = ::mmap(nullptr, offsets.size, protection, MAP_SHARED, file, offsets.start);
  if (base == MAP_FAILED) throw ResourceError("out of memory");
  return {static_cast<std::byte*>(base), [offsets](void* start) { ::munmap(start, offsets.size); }};
}

/// Lists the block for as long as the result lives, and then runs `then`.
template <class Then>
std::shared_ptr<void> list(Space::Entry entry, const Then& then) {
  const uint64_t end = entry.found.block.end();
  const std::scoped_lock lock(Space::get().mutex);
  if (!Space::get().by_end.emplace(end, std::move(entry)).second) {
    throw ResourceError("the memory is pinned already");
  }
  return {nullptr, [end, then](void* /*nothing*/) {
            {
              const std::scoped_lock again(Space::get().mutex);
              Space::get().by_end.erase(end);
            }
            then();
          }};
}

Block map_twice(int file, Region offsets, bool hidden, bool own) {
  const std::shared_ptr<std::byte> inner = map(file, offsets, PROT_READ | PROT_WRITE);
  const std::shared_ptr<std::byte> outer = hidden ? map(file, offsets, PROT_NONE) : inner;
  const Region region{reinterpret_cast<uintptr_t>(outer.get()), offsets.size};
  std::unique_lock lock(Space::get().mutex);
  const uint64_t id = ++Space::get().last_id;
  lock.unlock();
  return {region, list({{region, id, inner}, own ? offsets : Region{}}, [=, kept = outer] {
            if (!own) return;
            ::fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offsets.start,
                        align_up(offsets.size, page_size()));
          })};
}

}  // namespace

Block allocate(uint64_t size, bool hidden) {
  if (size > 64 * kGiB) throw ResourceError("out of memory");
  Space& space = Space::get();
  std::unique_lock lock(space.mutex);
  const Region offsets{space.file_size, size};
  space.file_size += align_up(size, page_size());
  if (::ftruncate(space.file.get(), space.file_size) != 0) throw ResourceError("out of memory");
  lock.unlock();
  return map_twice(space.file.get(), offsets, hidden, true);
}

std::shared_ptr<void> list_mapping(Region region, std::byte* bytes) {
  std::unique_lock lock(Space::get().mutex);
  const uint64_t id = ++Space::get().last_id;
  lock.unlock();
  return list({{region, id, {std::shared_ptr<void>(), bytes}, true}, {}}, [] {});
}

std::shared_ptr<void> pin(Region region, bool is_read_only) {
  constexpr int kPopulateWrite = 23;
  if (!is_read_only && ::madvise(region.pointer(), 1, kPopulateWrite) != 0) {
    throw ResourceError("the memory cannot be written");
  }
  const std::shared_ptr<std::byte> unowned(std::shared_ptr<void>(),
                                           static_cast<std::byte*>(region.pointer()));
  return list({{region, 0, unowned}, {}}, [] {});
}

std::string share(uint64_t address) {
  Space& space = Space::get();
  const std::scoped_lock lock(space.mutex);
  const auto found = space.by_end.upper_bound(address);
  if (found == space.by_end.end() || found->second.found.block.start != address ||
      found->second.offsets.size == 0) {
    throw ResourceError("that is not the start of a device's own allocation");
  }
  return Encoder().put(Handle{::getpid(), space.file.get(), found->second.offsets}).take();
}

Block open(std::string_view handle) {
  const auto [process, number, offsets] = Decoder(handle).get<Handle>();
  if (process == ::getpid()) throw ResourceError("a process cannot open its own handle");
  const Descriptor file(
      ::open(text("/proc/", process, "/fd/", number).c_str(), O_RDWR | O_CLOEXEC));
  return map_twice(file.get(), offsets, true, false);
}

Found find(uint64_t address) {
  Space& space = Space::get();
  const std::scoped_lock lock(space.mutex);
  const auto next = space.by_end.upper_bound(address);
  if (next == space.by_end.end() || next->second.found.block.start > address) return {};
  const Found& found = next->second.found;
  return {found.block,
          found.id,
          {found.bytes, found.bytes.get() + (address - found.block.start)},
          found.is_mapping};
}

}  // namespace towline::test::address_space
