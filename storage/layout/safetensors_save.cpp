#include <algorithm>
#include <array>
#include <iomanip>
#include <list>
#include <set>
#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/file.hpp>
#include <towline/common/steps.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>
#include <towline/storage/layout/safetensors.hpp>
#include <towline/storage/layout/safetensors_header.hpp>

namespace towline {
namespace {

namespace fs = std::filesystem;
using Entry = Layout::Entry;
using Part = std::vector<const Entry*>;

constexpr std::string_view kSingleName = "model.safetensors";
constexpr std::string_view kIndexName = "model.safetensors.index.json";

uint64_t stored_size(const Entry& entry) { return entry.view.numel() * entry.view.dtype.size(); }

std::vector<Part> split(const Layout& layout, uint64_t max_size) {
  std::vector<Part> parts(1);
  uint64_t size = 0;
  for (const Entry& entry : layout.entries()) {
    if (!parts.back().empty() && size + stored_size(entry) > max_size) {
      parts.emplace_back();
      size = 0;
    }
    parts.back().push_back(&entry);
    size += stored_size(entry);
  }
  return parts;
}

/// Each entry that repeats an earlier one's view, with that one's name.
std::map<std::string, std::string> find_ties(const Layout& layout) {
  std::map<std::string, std::string> ties;
  for (const Layout::Extent& extent : layout.extents()) {
    for (const size_t index : extent.entries) {
      const Entry& entry = layout.entries()[index];
      const size_t first = *std::ranges::find_if(
          extent.entries, [&](size_t other) { return layout.entries()[other].view == entry.view; });
      if (first != index) ties[entry.name] = layout.entries()[first].name;
    }
  }
  return ties;
}

void write_tensor(OutputFile& file, const Memory& memory, const View& view, Progress* progress) {
  if (view.is_contiguous()) {
    in_steps(view.region().size, progress, [&](uint64_t at, uint64_t size) {
      read_on_host(memory, std::array{Region{view.region().start + at, size}},
                   [&](std::span<const std::byte> bytes) { file.write(bytes); });
    });
    return;
  }
  const View row_major = View::contiguous(view.dtype, view.shape);
  const Memory scratch(Allocation::create(row_major.region().size));
  Plan plan;
  plan.add(view, row_major);
  copy_now(plan, memory, scratch);
  write_tensor(file, scratch, row_major, progress);
}

void write_part(OutputFile& file, const Memory& memory, const Part& part,
                const std::map<std::string, std::string>& ties, Progress* progress) {
  // The format allows no padding, so the widest elements go first to keep all of them aligned.
  Part by_width = part;
  std::ranges::stable_sort(by_width, std::greater{},
                           [](const Entry* entry) { return entry->view.dtype.size(); });
  std::map<const Entry*, uint64_t> offsets;
  uint64_t end = 0;
  for (const Entry* entry : by_width) {
    offsets[entry] = std::exchange(end, end + stored_size(*entry));
  }
  SafetensorsHeader header;
  for (const Entry* entry : part) {
    header.tensors.push_back(
        {entry->name, View::contiguous(entry->view.dtype, entry->view.shape, offsets[entry])});
    if (const auto tie = ties.find(entry->name); tie != ties.end()) header.ties.insert(*tie);
  }
  file.write(Encoder().put_string(header.serialize()).take());
  for (const Entry* entry : by_width) write_tensor(file, memory, entry->view, progress);
  file.close();
  heed_interrupts_now();  // Syncing can be most of a save, and no old file has been replaced yet.
}

std::string shard_name(size_t index, size_t count) {
  return text("model-", std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5), count,
              ".safetensors");
}

bool is_checkpoint_name(std::string name) {
  if (name == kSingleName || name == kIndexName) return true;
  std::ranges::replace_if(name, [](char c) { return c >= '0' && c <= '9'; }, '0');
  return name == "model-00000-of-00000.safetensors";
}

/// Files of an earlier checkpoint would shadow the new one, or be taken for part of it.
void remove_others(const fs::path& folder, const std::set<std::string>& kept) {
  for (const std::string& name : list_folder(folder)) {
    std::error_code error;
    if (is_checkpoint_name(name) && !kept.contains(name)) fs::remove(folder / name, error);
    if (error) throw_errno(error.value(), text("cannot remove ", quote((folder / name).native())));
  }
}

}  // namespace

void save_safetensors(const TensorSet& tensors, const fs::path& path,
                      std::optional<uint64_t> max_shard_size, Progress* progress) {
  if (path.empty()) throw InvalidArgumentError("cannot save to an empty path");
  const std::vector<Part> parts = split(tensors.layout(), max_shard_size.value_or(UINT64_MAX));
  const auto ties = find_ties(tensors.layout());
  uint64_t total = 0;
  for (const Entry& entry : tensors.layout().entries()) total += stored_size(entry);
  if (progress != nullptr) progress->total += total;
  await(mark_current_streams(tensors.memory()));
  if (path.extension() == ".safetensors") {
    if (max_shard_size) {
      throw InvalidArgumentError("shards need a folder, and ", quote(path.native()), " is a file");
    }
    make_folder(path.parent_path());
    OutputFile file(path);
    write_part(file, tensors.memory(), parts.front(), ties, progress);
    file.commit();
    return;
  }

  make_folder(path);
  std::list<OutputFile> files;
  std::set<std::string> names;
  const auto open = [&](std::string_view name) -> OutputFile& {
    names.emplace(name);
    return files.emplace_back(path / name);
  };
  if (parts.size() == 1) {
    write_part(open(kSingleName), tensors.memory(), parts.front(), ties, progress);
  } else {
    ShardIndex index;
    for (size_t number = 0; number < parts.size(); ++number) {
      const std::string name = shard_name(number, parts.size());
      write_part(open(name), tensors.memory(), parts[number], ties, progress);
      for (const Entry* entry : parts[number]) index.emplace_back(entry->name, name);
    }
    open(kIndexName).write(serialize_shard_index(index, total));
  }
  // Stopped halfway, this must not leave an index that joins old shards to new ones.
  if (std::error_code ignored; parts.size() > 1) fs::remove(path / kIndexName, ignored);
  for (OutputFile& file : files) file.commit();
  remove_others(path, names);
}

}  // namespace towline
