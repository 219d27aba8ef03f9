#include <algorithm>
#include <set>
#include <unordered_map>

#include <towline/common/error.hpp>
#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/files/checkpoint_names.hpp>
#include <towline/storage/layout/files/read_plan.hpp>
#include <towline/storage/layout/files/shard_file.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline {
namespace {

namespace fs = std::filesystem;

/// A tensor and the file that holds it.
struct StoredTensor {
  std::shared_ptr<const ShardFile> file;
  const Layout::Entry* entry;
};

std::vector<StoredTensor> list_file(const fs::path& path) {
  const auto file = std::make_shared<const ShardFile>(path);
  std::vector<StoredTensor> stored;
  for (const Layout::Entry& entry : file->layout().entries()) stored.push_back({file, &entry});
  return stored;
}

std::vector<StoredTensor> list_index(const fs::path& path) {
  std::map<std::string, std::shared_ptr<const ShardFile>> files;
  std::vector<StoredTensor> stored;
  for (const auto& [name, shard] : read_shard_index(path)) {
    auto& file = files[shard];
    if (!file) file = std::make_shared<const ShardFile>(path.parent_path() / shard);
    const Layout::Entry* entry = file->layout().find(name);
    if (entry == nullptr) {
      throw FormatError("cannot load ", quote(path.native()), ": it puts tensor ", quote(name),
                        " in ", quote(shard), ", which does not hold it");
    }
    stored.push_back({file, entry});
  }
  // transformers loads all that the shards hold, whether or not the index lists it.
  std::set<std::string_view> names;
  for (const StoredTensor& tensor : stored) names.insert(tensor.entry->name);
  for (const auto& [shard, file] : files) {
    for (const Layout::Entry& entry : file->layout().entries()) {
      if (names.insert(entry.name).second) stored.push_back({file, &entry});
    }
  }
  return stored;
}

bool same_contents(const StoredTensor& first, const StoredTensor& second) {
  const View& a = first.entry->view;
  const View& b = second.entry->view;
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  for (uint64_t at = 0; at < a.region().size; at += kMiB) {
    heed_interrupts();
    const uint64_t size = std::min(kMiB, a.region().size - at);
    if (first.file->read(a.offset + at, size) != second.file->read(b.offset + at, size)) {
      return false;
    }
  }
  return true;
}

/// Lays the tensors end to end, and packs the result. A tensor that is noted as tied becomes an
/// alias if its bytes really are the same.
Layout lay_out(const std::vector<StoredTensor>& stored) {
  std::vector<Layout::Entry> entries;
  std::unordered_map<std::string_view, size_t> earlier;
  uint64_t end = 0;
  for (const StoredTensor& tensor : stored) {
    Layout::Entry entry = *tensor.entry;
    const auto tie = tensor.file->ties().find(entry.name);
    const auto tied_to =
        tie == tensor.file->ties().end() ? earlier.end() : earlier.find(tie->second);
    if (tied_to != earlier.end() && same_contents(tensor, stored[tied_to->second])) {
      entry.view = entries[tied_to->second].view;
    } else {
      entry.view.offset = end;
      end = entry.view.region().end();
    }
    earlier.emplace(tensor.entry->name, entries.size());
    entries.push_back(std::move(entry));
  }
  return pack_layout(Layout(std::move(entries)));
}

/// Throws if `file` is one shard of a set. It is one if an index beside it lists it among others,
/// or if its name says so.
void refuse_shard(const fs::path& file, const WeightsName& name, const FolderListing& beside) {
  if (name.kind == WeightsFileKind::kIndex) return;
  for (const WeightsName& other : weights_among(beside.names)) {
    if (other.kind != WeightsFileKind::kIndex || !other.safetensors) continue;
    const fs::path index = file.parent_path() / other.name;
    std::set<std::string> shards;
    // A damaged index of other weights is no reason to refuse this file.
    static_cast<void>(attempt([&] {
      for (const auto& [tensor, shard] : read_shard_index(index)) shards.insert(shard);
    }));
    if (shards.size() > 1 && shards.contains(name.name)) {
      throw InvalidArgumentError(quote(file.native()), " is one shard of ", shards.size(),
                                 " (name its folder, or ", quote(index.native()), ")");
    }
  }
  name.refuse_shard(file.native());
}

std::map<std::string, InputFile> open_carried(const fs::path& folder, const FolderListing& listing,
                                              std::string_view stem) {
  std::vector<std::string> names = listing.names;
  for (const std::string& name : listing.names) {
    if (std::error_code ignored;
        is_carried_folder(name) && fs::is_directory(folder / name, ignored)) {
      for (const std::string& inner : list_folder(folder / name))
        names.push_back(text(name, '/', inner));
    }
  }
  const bool holds_model = listing.holds_model();
  std::map<std::string, InputFile> files;
  for (const std::string& name : names) {
    if (is_carried_name(name) && goes_with(name, stem, holds_model)) {
      files.emplace(name, InputFile(folder / name));
    }
  }
  return files;
}

}  // namespace

struct Checkpoint::OpenCheckpoint {
  OpenCheckpoint(fs::path given, const fs::path& file)
      : path(std::move(given)),
        stored(file.extension() == ".json" ? list_index(file) : list_file(file)),
        layout(lay_out(stored)) {
    const ShardFile* last = nullptr;
    for (const StoredTensor& tensor : stored) {
      if (std::exchange(last, tensor.file.get()) == tensor.file.get()) continue;
      metadata.insert(last->metadata().begin(), last->metadata().end());
    }
  }

  void read_at(uint64_t offset, std::span<std::byte> into, bool is_direct) const {
    const std::vector<Layout::Extent>& extents = layout.extents();
    auto extent = std::ranges::upper_bound(
        extents, offset, {}, [](const Layout::Extent& each) { return each.region.end(); });
    while (!into.empty()) {
      const Region region = extent->region;
      const bool padding = offset < region.start;
      const std::span part =
          into.first(std::min(into.size(), (padding ? region.start : region.end()) - offset));
      if (padding) {
        std::ranges::fill(part, std::byte{});
      } else {
        const StoredTensor& tensor = stored[extent->entries.front()];
        const uint64_t start = tensor.entry->view.offset + (offset - region.start);
        is_direct&& part.size() >= kMiB ? tensor.file->read_directly(start, part)
                                        : tensor.file->read(start, part);
        ++extent;
      }
      offset += part.size();
      into = into.subspan(part.size());
    }
  }

  fs::path path;
  /// `stored[i]` is where the layout's entry `i` comes from.
  std::vector<StoredTensor> stored;
  Layout layout;
  std::string stem;
  std::map<std::string, std::string> metadata;
  std::map<std::string, InputFile> files;
};

Checkpoint::Checkpoint(const fs::path& path, std::string_view variant) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  const fs::path folder = is_folder ? path : folder_of_file(path);
  FolderListing listing;
  std::optional<WeightsName> name;
  if (is_folder) {
    listing = FolderListing::of(folder);
    listing.refuse_adapter_beside_model();
    name = listing.choose(variant);
  } else {
    name = WeightsName::parse(path.filename().native());
  }
  auto state = std::make_shared<OpenCheckpoint>(path, is_folder ? folder / name->name : path);
  if (!is_folder && name) {
    if (!variant.empty() && name->variant != variant) {
      throw InvalidArgumentError(quote(path.native()), " is not of the variant ", quote(variant),
                                 " (name its folder)");
    }
    // A file can be readable in a folder that cannot be listed.
    static_cast<void>(attempt([&] { listing.names = list_folder(folder); }));
    refuse_shard(path, *name, listing);
  }
  if (name && is_known_stem(name->stem)) state->stem = name->stem;
  // A file of any other name may lie among files that have nothing to do with it.
  if (is_folder || !state->stem.empty()) state->files = open_carried(folder, listing, state->stem);
  state_ = std::move(state);
}

Checkpoint Checkpoint::tensors_only(const fs::path& path) {
  std::error_code ignored;
  const fs::path file =
      fs::is_directory(path, ignored) ? path / FolderListing::of(path).choose({}).name : path;
  return Checkpoint(std::make_shared<const OpenCheckpoint>(path, file));
}

const fs::path& Checkpoint::path() const { return state_->path; }
const Layout& Checkpoint::layout() const { return state_->layout; }
const std::string& Checkpoint::stem() const { return state_->stem; }
const std::map<std::string, std::string>& Checkpoint::metadata() const { return state_->metadata; }

std::map<std::string, std::string> Checkpoint::files() const {
  std::map<std::string, std::string> contents;
  uint64_t total = 0;
  attempt([&] {
    for (const auto& [name, file] : state_->files) {
      total += file.size();
      if (total > kMaxCarriedBytes) {
        throw FormatError("with ", quote(name), " its configuration and tokenizer files exceed ",
                          format_bytes(kMaxCarriedBytes));
      }
      check_carried(name, contents[name] = file.read(0, file.size()));
    }
  })
      .within(text("cannot load ", quote(path().native())))
      .check();
  return contents;
}

void Checkpoint::read(const Plan& plan, const Memory& into, const std::atomic<bool>& cancelled,
                      Progress* progress) const {
  if (!plan.fits(layout().nbytes(), into.size())) {
    throw InvalidArgumentError("the plan reaches past the end of ", quote(path().native()),
                               ", or of its destination");
  }
  // The page cache spares the next reader of a checkpoint the disk, but only if it can hold it.
  static const uint64_t kMemory = memory_limit();
  const bool is_direct = into.on_device() && layout().nbytes() > kMemory;
  const auto read_at = [&](uint64_t offset, std::span<std::byte> bytes) {
    state_->read_at(offset, bytes, is_direct);
  };
  read_plan(plan, read_at, into, cancelled, progress);
}

}  // namespace towline
