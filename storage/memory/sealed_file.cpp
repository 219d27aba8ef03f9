#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <towline/common/error.hpp>
#include <towline/common/parallel.hpp>
#include <towline/common/system.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/memory/device.hpp>
#include <towline/storage/memory/sealed_file.hpp>

namespace towline {
namespace {

constexpr int kFixedSize = F_SEAL_SHRINK | F_SEAL_GROW;

Descriptor make_memory_file(uint64_t size) {
  Descriptor file(::memfd_create("towline", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0) {
    throw_errno(errno, "cannot make a memory file");
  }
  return file;
}

std::shared_ptr<void> map_memory_file(const Descriptor& file, uint64_t size, int protection) {
  void* base = ::mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
  if (base == MAP_FAILED) {
    const int reason = errno;
    throw ResourceError("cannot allocate ", format_bytes(size), ": ", errno_text(reason));
  }
  ::madvise(base, size, MADV_HUGEPAGE);
  return {base, [size](void* start) { ::munmap(start, size); }};
}

void add_seals(const Descriptor& file, int seals) {
  if (::fcntl(file.get(), F_ADD_SEALS, seals | kFixedSize | F_SEAL_SEAL) != 0) {
    throw_errno(errno, "cannot seal a memory file (it takes Linux 5.1)");
  }
}

/// Returns an allocation that keeps its file open. Each takes a descriptor, and a node with many
/// versions must still be able to accept peers, so their number is limited.
std::shared_ptr<Allocation> keep_with_file(const std::shared_ptr<void>& mapping, uint64_t size,
                                           Descriptor file) {
  static std::atomic<uint64_t> files = 0;
  if (files >= descriptor_limit() / 4) {
    throw ResourceError("a quarter of the open files are shared memory (raise `ulimit -n`)");
  }
  ++files;
  std::shared_ptr<void> counted(nullptr, [mapping](void* /*nothing*/) { --files; });
  return std::make_shared<Allocation>(mapping.get(), size, std::move(counted), std::move(file));
}

/// Gives a new mapping its pages. Pinning would do that on one thread, which clears pages at a
/// tenth of a bus's rate.
void populate(std::byte* data, uint64_t size) {
  constexpr uint64_t kStep = 8 * kMiB;
  constexpr int kPopulateWrite = 23;  // Before Linux 5.14 this fails, and pinning does the work.
  std::atomic<uint64_t> taken = 0;
  run_in_parallel(threads_to_copy(size), [&](const std::atomic<bool>& /*failed*/) {
    for (uint64_t at = taken.fetch_add(kStep); at < size; at = taken.fetch_add(kStep)) {
      ::madvise(data + at, std::min(kStep, size - at), kPopulateWrite);
    }
  });
}

}  // namespace

std::shared_ptr<Allocation> create_shared_memory(uint64_t size) {
  Descriptor file = make_memory_file(size);
  const std::shared_ptr<void> mapping = map_memory_file(file, size, PROT_READ | PROT_WRITE);
  add_seals(file, F_SEAL_FUTURE_WRITE);  // Ours is now the only writable mapping that there can be.
  return keep_with_file(mapping, size, std::move(file));
}

Descriptor fill_and_seal(uint64_t size, Device& device,
                         const std::function<void(const std::shared_ptr<Allocation>&)>& fill) {
  const Descriptor file = make_memory_file(size);
  {
    const std::shared_ptr<void> mapping = map_memory_file(file, size, PROT_READ | PROT_WRITE);
    ::madvise(mapping.get(), size, MADV_DONTFORK);  // A child's mapping would prevent the seal.
    const auto bytes = std::make_shared<Allocation>(mapping.get(), size, nullptr);
    populate(bytes->data(), size);
    const std::shared_ptr<void> pinned = device.pin(whole_pages(bytes->region()));
    fill(bytes);
  }
  add_seals(file, F_SEAL_WRITE);
  // Before Linux 6.7, such a file can be mapped only through a descriptor that cannot write.
  Descriptor reopened(::open(text("/proc/self/fd/", file.get()).c_str(), O_RDONLY | O_CLOEXEC));
  if (!reopened) throw_errno(errno, "cannot reopen a memory file");
  return reopened;
}

std::shared_ptr<Allocation> map_sealed_file(Descriptor file, uint64_t size) {
  constexpr int kUnchangeable = kFixedSize | F_SEAL_WRITE;
  struct stat status{};
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kUnchangeable) != kUnchangeable || ::fstat(file.get(), &status) != 0 ||
      static_cast<uint64_t>(status.st_size) != size) {
    throw FormatError("it is not a sealed memory file of ", size, " bytes");
  }
  const std::shared_ptr<void> mapping = map_memory_file(file, size, PROT_READ);
  return keep_with_file(mapping, size, std::move(file));
}

}  // namespace towline
