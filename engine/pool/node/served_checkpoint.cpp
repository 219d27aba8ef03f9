#include <sys/stat.h>

#include <algorithm>
#include <map>

#include <towline/common/file.hpp>
#include <towline/common/steps.hpp>
#include <towline/engine/pool/node/served_checkpoint.hpp>
#include <towline/engine/pool/protocol/version_layout.hpp>
#include <towline/storage/memory/checksum.hpp>

namespace towline::pooling {
namespace {

/// Returns the files that a checkpoint may have been read from.
std::vector<std::filesystem::path> files_of(const Checkpoint& checkpoint) {
  const std::filesystem::path path = std::filesystem::absolute(checkpoint.path());
  const bool is_folder = std::filesystem::is_directory(path);
  const std::filesystem::path folder = is_folder ? path : folder_of_file(path);
  std::vector files{path};
  for (const auto& [name, contents] : checkpoint.files()) files.push_back(folder / name);
  if (!is_folder && path.extension() != ".json") return files;
  for (const std::string& name : list_folder(folder)) {
    if (name.find(".safetensors") != std::string::npos) files.push_back(folder / name);
  }
  return files;
}

/// Returns the size and modification time of each regular file among `files`.
auto stat_files(std::span<const std::filesystem::path> files) {
  std::map<std::filesystem::path, std::array<int64_t, 3>> found;
  for (const std::filesystem::path& file : files) {
    if (struct stat status{}; ::stat(file.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
      found[file] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
    }
  }
  return found;
}

ContentId content_of(const std::string& name, uint64_t ordinal, const TensorSet& entries) {
  Checksum sum;
  const std::string heading = encode(name, ordinal, entries.layout());
  sum.add(std::as_bytes(std::span(heading)));
  for (const Span& span : entries.memory().spans()) {
    in_steps(span.size, nullptr,
             [&](uint64_t offset, uint64_t size) { sum.add({span.data + offset, size}); });
  }
  return ContentId{sum.value()};
}

}  // namespace

std::vector<AdoptedVersion> load_checkpoints(
    const std::vector<std::pair<std::string, Checkpoint>>& checkpoints, uint64_t capacity,
    Progress* progress) {
  std::vector<CheckpointImage> images;
  uint64_t free = capacity;
  for (const auto& [name, checkpoint] : checkpoints) {
    const uint64_t size = images.emplace_back(checkpoint).layout().nbytes();
    if (size > free) {
      throw ResourceError("the pool is full: ", quote(name), " needs ", format_bytes(size),
                          " of this node, and ", format_bytes(free), " of ", format_bytes(capacity),
                          " are free (raise its capacity, or push to a pool of several nodes)");
    }
    free -= size;
  }
  std::vector<AdoptedVersion> loaded;
  for (const CheckpointImage& image : images) {
    const auto& [name, checkpoint] = checkpoints[loaded.size()];
    const std::vector<std::filesystem::path> files = files_of(checkpoint);
    const auto can_reread = [files, before = stat_files(files)] {
      return stat_files(files) == before;
    };
    TensorSet entries = TensorSet::allocate(Layout(image.layout().entries()), Sharing::kShared);
    image.read({0, image.layout().nbytes()}, entries.memory(), progress);
    const ContentId content =
        content_of(name, std::ranges::count(loaded, name, &AdoptedVersion::name), entries);
    loaded.push_back({name, std::move(entries), image.tensors(), content, can_reread});
  }
  return loaded;
}

}  // namespace towline::pooling
