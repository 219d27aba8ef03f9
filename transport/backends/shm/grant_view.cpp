#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>

#include <towline/common/local_socket.hpp>
#include <towline/common/process.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/backends/shm/grant_view.hpp>

namespace towline::shm {
namespace {

/// Maps a file for reading. Returns null unless the file is sealed so that it keeps `size` bytes.
std::shared_ptr<const std::byte> map_file(const Descriptor& file, uint64_t size) {
  struct stat status{};
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0 ||
      static_cast<uint64_t>(status.st_size) < size) {
    return nullptr;
  }
  void* base = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (base == MAP_FAILED) return nullptr;
  // Neither a forked child nor a core dump should keep the target's memory.
  ::madvise(base, size, MADV_DONTFORK);
  ::madvise(base, size, MADV_DONTDUMP);
  return {static_cast<const std::byte*>(base),
          [base, size, process = ProcessMark()](const std::byte* /*data*/) {
            if (!process.inherited()) ::munmap(base, size);
          }};
}

/// Keeps `file` open, unless such files already take a quarter of the descriptor limit.
std::shared_ptr<const Descriptor> keep_if_spare(Descriptor file) {
  static std::atomic<uint64_t> kept = 0;
  if (kept >= descriptor_limit() / 4) return nullptr;
  ++kept;
  return {new Descriptor(std::move(file)), [](const Descriptor* held) {
            const std::unique_ptr<const Descriptor> owned(held);
            --kept;
          }};
}

}  // namespace

ExportedKeys export_grant(const GrantedMemory& granted) {
  const std::set<const Allocation*> whole = granted.whole_allocations();
  ShmKeys keys;
  std::vector<int> numbers;
  for (const Span& span : granted.memory.spans()) {
    uint64_t key = 0;
    if (const Descriptor& file = span.owner->file(); file && whole.contains(span.owner.get())) {
      const size_t index = std::ranges::find(numbers, file.get()) - numbers.begin();
      if (index == numbers.size() && index < DescriptorMessage::kMaxDescriptors) {
        numbers.push_back(file.get());
        keys.files.value.push_back(span.owner->region());
      }
      if (index < numbers.size()) key = index + 1;
    }
    keys.windows.value.push_back({span.region().start, span.size, key});
  }
  return {encode(keys), std::move(numbers)};
}

void send_files(const Descriptor& socket, uint64_t label, ExportedKeys& exported) {
  if (send_descriptors(socket, label, std::any_cast<const std::vector<int>&>(exported.hold))) {
    exported.keys += encode(label);
  }
}

GrantView::GrantView(ShmKeys keys, uint64_t size, const Descriptor& socket)
    : windows_(std::move(keys.windows.value), size) {
  for (const Region& file : keys.files.value) files_.push_back({file, nullptr});
  for (const KeyWindow& window : windows_.windows()) {
    if (window.key == 0) continue;
    const Region file = window.key <= files_.size() ? files_[window.key - 1].at_target : Region{};
    if (window.size > file.size || window.address - file.start > file.size - window.size) {
      throw FormatError("the grant's keys point outside its files");
    }
  }
  if (!keys.label) return;
  std::optional<DescriptorMessage> message = receive_descriptors(socket);
  while (message && message->label != *keys.label) message = receive_descriptors(socket);
  if (!message) return;
  for (size_t i = 0; i < std::min(files_.size(), message->descriptors.size()); ++i) {
    files_[i].mapping = map_file(message->descriptors[i], files_[i].at_target.size);
  }
  if (whole_mapping()) sole_file_ = keep_if_spare(std::move(message->descriptors[0]));
}

std::shared_ptr<Allocation> GrantView::whole_mapping() const {
  const auto& windows = windows_.windows();
  if (windows.size() != 1 || files_.size() != 1 || !files_[0].mapping ||
      files_[0].at_target.size != windows[0].size) {
    return nullptr;
  }
  return std::make_shared<Allocation>(const_cast<std::byte*>(files_[0].mapping.get()),
                                      windows[0].size, files_[0].mapping);
}

std::shared_ptr<Allocation> GrantView::map_privately() const {
  if (!sole_file_) {
    throw ResourceError("it is not one piece of shared memory, or too many files are open here");
  }
  const uint64_t size = files_[0].at_target.size;
  void* base = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                      sole_file_->get(), 0);
  if (base == MAP_FAILED) throw_errno(errno, text("cannot map ", format_bytes(size)));
  return std::make_shared<Allocation>(
      base, size, std::shared_ptr<void>(base, [size](void* start) { ::munmap(start, size); }));
}

GrantView::SourceRange GrantView::at(uint64_t offset) const {
  const KeyWindow window = windows_.at(offset);
  const SharedFile* file = window.key == 0 ? nullptr : &files_[window.key - 1];
  const bool mapped = file != nullptr && file->mapping;
  return {{window.address, window.size},
          mapped ? file->mapping.get() + (window.address - file->at_target.start) : nullptr};
}

}  // namespace towline::shm
