#include <algorithm>
#include <unordered_map>

#include <towline/common/codec.hpp>
#include <towline/common/file.hpp>
#include <towline/common/steps.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/packing.hpp>
#include <towline/storage/layout/safetensors.hpp>
#include <towline/storage/layout/safetensors_header.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

namespace towline {
namespace {

namespace fs = std::filesystem;

template <class Parse>
auto parse_file(const fs::path& path, Parse parse) {
  try {
    return parse();
  } catch (const FormatError& error) {
    throw FormatError("cannot load ", quote(path.native()), ": ", error.what());
  }
}

void refuse_lookalikes(std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    throw FormatError("it is a Git LFS pointer, not the data (run `git lfs pull`)");
  }
  if (start.starts_with("PK\x03\x04") && !start.substr(4).starts_with(std::string(4, '\0'))) {
    throw FormatError("it is a zip archive, as torch.save writes; only safetensors is read");
  }
}

/// One safetensors file, open and checked.
class ShardFile {
 public:
  explicit ShardFile(const fs::path& path) : file_(path) {
    SafetensorsHeader header = parse_file(path, [&] { return read_header(); });
    ties_ = std::move(header.ties);
    layout_ = Layout(std::move(header.tensors));
  }

  const Layout& layout() const { return layout_; }
  const std::map<std::string, std::string>& ties() const { return ties_; }

  void read(uint64_t offset, std::span<std::byte> into) const { file_.read(data_ + offset, into); }
  std::string read(uint64_t offset, uint64_t size) const {
    return file_.read(data_ + offset, size);
  }

 private:
  SafetensorsHeader read_header() {
    constexpr uint64_t kPrefix = sizeof(uint64_t);
    const std::string start = file_.read(0, std::min<uint64_t>(file_.size(), 32));
    refuse_lookalikes(start);
    if (start.size() < kPrefix) throw FormatError("it is cut short, at ", start.size(), " bytes");
    const auto size = Decoder(start).get<uint64_t>();
    if (size > SafetensorsHeader::kMaxSize) {
      throw FormatError("it is not a safetensors file: its header would be ", format_bytes(size));
    }
    data_ = kPrefix + size;
    if (data_ > file_.size()) throw FormatError("it is cut short, inside its header");
    return SafetensorsHeader::parse(file_.read(kPrefix, size), file_.size() - data_);
  }

  InputFile file_;
  uint64_t data_ = 0;
  Layout layout_;
  std::map<std::string, std::string> ties_;
};

/// A tensor and the file that holds it.
struct Stored {
  std::shared_ptr<const ShardFile> file;
  const Layout::Entry* entry;
};

std::vector<Stored> list_file(const fs::path& path) {
  const auto file = std::make_shared<const ShardFile>(path);
  std::vector<Stored> stored;
  for (const Layout::Entry& entry : file->layout().entries()) stored.push_back({file, &entry});
  return stored;
}

std::vector<Stored> list_index(const fs::path& path) {
  const InputFile input(path);
  const ShardIndex index = parse_file(path, [&] {
    if (input.size() > SafetensorsHeader::kMaxSize) throw FormatError("it is too large an index");
    const std::string json = input.read(0, input.size());
    refuse_lookalikes(json);
    return parse_shard_index(json);
  });
  std::map<std::string, std::shared_ptr<const ShardFile>> files;
  std::vector<Stored> stored;
  for (const auto& [name, shard] : index) {
    auto& file = files[shard];
    if (!file) file = std::make_shared<const ShardFile>(path.parent_path() / shard);
    const Layout::Entry* entry = file->layout().find(name);
    if (entry == nullptr) {
      throw FormatError("cannot load ", quote(path.native()), ": it puts tensor ", quote(name),
                        " in ", quote(shard), ", which does not hold it");
    }
    stored.push_back({file, entry});
  }
  return stored;
}

/// The file in `folder` that stands for its checkpoint.
fs::path find_checkpoint(const fs::path& folder) {
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with('.')) continue;  // Such as the "._" files that macOS leaves.
    if (name.ends_with(".safetensors")) files.push_back(name);
    if (name.ends_with(".safetensors.index.json")) indexes.push_back(name);
  }
  for (const std::string stem : {"model.safetensors", "diffusion_pytorch_model.safetensors"}) {
    if (std::ranges::count(files, stem) != 0) return folder / stem;
    if (const auto index = stem + ".index.json"; std::ranges::count(indexes, index) != 0) {
      return folder / index;
    }
  }
  const std::vector<std::string>& found = indexes.empty() ? files : indexes;
  if (found.empty()) throw NotFoundError(quote(folder.native()), " holds no safetensors file");
  if (indexes.empty() && found[0].find("-of-") != std::string::npos) {
    throw NotFoundError(quote(folder.native()), " holds the shard ", quote(found[0]),
                        " but no .safetensors.index.json");
  }
  if (found.size() > 1) {
    throw InvalidArgumentError(quote(folder.native()), " holds several checkpoints, such as ",
                               quote(found[0]), " and ", quote(found[1]), " (name one of them)");
  }
  return folder / found[0];
}

bool same_contents(const Stored& first, const Stored& second) {
  const View& a = first.entry->view;
  const View& b = second.entry->view;
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  for (uint64_t at = 0; at < a.region().size; at += kMiB) {
    const uint64_t size = std::min(kMiB, a.region().size - at);
    if (first.file->read(a.offset + at, size) != second.file->read(b.offset + at, size)) {
      return false;
    }
  }
  return true;
}

void read_onto_device(const std::vector<const Stored*>& stored, const TensorSet& into,
                      Progress* progress) {
  await(mark_current_streams(into.memory()));
  const Memory ring = borrow_ring(*into.memory().sole_device());
  for (const Stored* tensor : stored) {
    const Region region = into.layout().find(tensor->entry->name)->view.region();
    const auto carry = [&](uint64_t at, uint64_t size) {
      tensor->file->read(tensor->entry->view.offset + at, {ring.spans()[0].data, size});
      Plan part;
      part.add({0, region.start + at, size});
      copy_now(part, ring, into.memory());
    };
    in_steps(region.size, progress, carry, ring.size());
  }
}

}  // namespace

TensorSet load_safetensors(const fs::path& path, Location location, Progress* progress) {
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? find_checkpoint(path) : path;
  const std::vector<Stored> stored =
      file.extension() == ".json" ? list_index(file) : list_file(file);

  // Lay the tensors end to end, each tied one on its twin, and pack that.
  std::vector<Layout::Entry> entries;
  std::vector<const Stored*> to_read;
  std::unordered_map<std::string_view, size_t> earlier;
  uint64_t end = 0;
  for (const Stored& tensor : stored) {
    Layout::Entry entry = *tensor.entry;
    const auto tie = tensor.file->ties().find(entry.name);
    const auto twin = tie == tensor.file->ties().end() ? earlier.end() : earlier.find(tie->second);
    if (twin != earlier.end() && same_contents(tensor, stored[twin->second])) {
      entry.view = entries[twin->second].view;
    } else {
      entry.view.offset = end;
      end = entry.view.region().end();
      to_read.push_back(&tensor);
    }
    earlier.emplace(tensor.entry->name, entries.size());
    entries.push_back(std::move(entry));
  }
  TensorSet tensors = TensorSet::allocate(pack_layout(Layout(std::move(entries))), location);
  if (progress != nullptr) progress->total += end;
  if (tensors.memory().on_device()) {
    read_onto_device(to_read, tensors, progress);
    return tensors;
  }
  for (const Stored* tensor : to_read) {
    const std::span bytes = tensors.bytes(tensor->entry->name);
    in_steps(bytes.size(), progress, [&](uint64_t at, uint64_t size) {
      tensor->file->read(tensor->entry->view.offset + at, bytes.subspan(at, size));
    });
  }
  return tensors;
}

}  // namespace towline
