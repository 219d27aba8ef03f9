#include <algorithm>
#include <list>
#include <set>
#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/file.hpp>
#include <towline/common/wait.hpp>
#include <towline/storage/layout/files/checkpoint_writer.hpp>
#include <towline/storage/layout/files/row_major_stream.hpp>
#include <towline/storage/layout/files/safetensors_header.hpp>
#include <towline/storage/layout/files/target_folder.hpp>

namespace towline {
namespace {

using Entry = Layout::Entry;
using ShardTensors = std::vector<const Entry*>;

uint64_t stored_size(const Entry& entry) { return entry.view.numel() * entry.view.dtype.size(); }

std::vector<ShardTensors> split(const Layout& layout, uint64_t max_size) {
  std::vector<ShardTensors> parts(1);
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

/// Maps the name of each entry that repeats an earlier entry's view to the earlier entry's name.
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

/// A file that is to be written. It holds the bytes of `start`, followed by those of `tensors`.
struct PlannedFile {
  std::filesystem::path path;
  std::string start;
  ShardTensors tensors = {};
  /// If no file exists at `path`, the new file takes this file's mode.
  std::optional<std::filesystem::path> predecessor = {};
};

PlannedFile plan_weights(std::filesystem::path path, const ShardTensors& part,
                         const std::map<std::string, std::string>& ties,
                         const std::map<std::string, std::string>& metadata) {
  // The format allows no padding, so the widest elements go first to keep all of them aligned.
  ShardTensors by_width = part;
  std::ranges::stable_sort(by_width, std::greater{},
                           [](const Entry* entry) { return entry->view.dtype.size(); });
  std::map<const Entry*, uint64_t> offsets;
  uint64_t end = 0;
  for (const Entry* entry : by_width) {
    offsets[entry] = std::exchange(end, end + stored_size(*entry));
  }
  SafetensorsHeader header{{}, {}, metadata};
  for (const Entry* entry : part) {
    header.tensors.push_back(
        {entry->name, View::contiguous(entry->view.dtype, entry->view.shape, offsets[entry])});
    if (const auto tie = ties.find(entry->name); tie != ties.end()) header.ties.insert(*tie);
  }
  return {std::move(path), encode(header.serialize()), std::move(by_width)};
}

uint64_t stored_size(const Layout& layout) {
  uint64_t total = 0;
  for (const Entry& entry : layout.entries()) total += stored_size(entry);
  return total;
}

/// Returns the files in the order of their commit: the weights, then the index that makes a
/// checkpoint of them, and then the carried files.
std::vector<PlannedFile> plan_folder(const Layout& layout, const CheckpointExtras& extras,
                                     const CheckpointTarget& target, const TargetFolder& folder) {
  const std::vector<ShardTensors> parts = split(layout, target.max_shard_size.value_or(UINT64_MAX));
  const std::vector<std::string> names = folder.weights_names(parts.size());
  const auto ties = find_ties(layout);
  std::vector<PlannedFile> files;
  ShardIndex index;
  for (size_t number = 0; number < parts.size(); ++number) {
    files.push_back(
        plan_weights(target.path / names[number], parts[number], ties, extras.metadata));
    for (const Entry* entry : parts[number]) index.emplace_back(entry->name, names[number]);
  }
  if (parts.size() > 1) {
    files.push_back(
        {target.path / folder.index_name(), serialize_shard_index(index, stored_size(layout))});
  }
  const auto old_weights = folder.old_weights();
  for (PlannedFile& file : files) file.predecessor = old_weights;
  for (const auto& [name, contents] : extras.files) {
    check_carried(name, contents);
    if (folder.takes(name)) files.push_back({target.path / name, contents});
  }
  return files;
}

void check_room(const std::filesystem::path& folder, uint64_t needed) {
  remove_abandoned_parts(folder);
  if (const auto free = free_disk_space(folder); free && needed > *free) {
    throw ResourceError("the disk is too full: the checkpoint needs ", format_bytes(needed), " in ",
                        quote(folder.native()), ", and ", format_bytes(*free),
                        " are free (old files go only once the new ones are whole)");
  }
}

/// Writes the files under temporary names in `folder`, and returns them uncommitted.
std::list<OutputFile> write_files(const std::vector<PlannedFile>& planned,
                                  const std::filesystem::path& folder, const ReadTensors& read,
                                  uint64_t tensor_bytes, Progress* progress) {
  uint64_t needed = tensor_bytes;
  for (const PlannedFile& file : planned) needed += file.start.size();
  check_room(folder, needed);
  if (progress != nullptr) progress->total += tensor_bytes;

  std::shared_ptr<PartNames> parts;
  std::list<OutputFile> files;
  size_t current = 0;
  // A file is begun when its first tensors have arrived, so a source that fails makes no folder.
  const auto current_file = [&]() -> OutputFile& {
    if (files.size() > current) return files.back();
    const PlannedFile& next = planned[current];
    make_folder(next.path.parent_path());
    if (!parts) parts = std::make_shared<PartNames>(folder);
    files.emplace_back(next.path, parts, next.predecessor).write(next.start);
    return files.back();
  };
  RowMajorStream stream(read, tensor_bytes, [&](std::span<const std::byte> bytes) {
    current_file().write(bytes);
    if (progress != nullptr) progress->done += bytes.size();
  });
  for (; current < planned.size(); ++current) {
    for (const Entry* entry : planned[current].tensors) stream.add(entry->view);
    stream.flush();
    current_file().close();
    heed_interrupts_now();  // Syncing can be most of a save, and no old file has been replaced yet.
  }
  return files;
}

}  // namespace

void write_checkpoint(const Layout& layout, const ReadTensors& read, const CheckpointExtras& extras,
                      const CheckpointTarget& target, Progress* progress) {
  const std::filesystem::path& path = target.path;
  if (path.empty()) throw InvalidArgumentError("cannot save to an empty path");
  if (path.extension() == ".safetensors") {
    if (target.max_shard_size || !target.variant.empty()) {
      throw InvalidArgumentError(target.max_shard_size ? "shards need" : "a variant needs",
                                 " a folder, and ", quote(path.native()), " is a file");
    }
    const PlannedFile file =
        plan_weights(path, split(layout, UINT64_MAX)[0], find_ties(layout), extras.metadata);
    write_files({file}, folder_of_file(path), read, stored_size(layout), progress).front().commit();
    return;
  }

  const TargetFolder folder(target, layout, extras);
  const std::vector<PlannedFile> planned = plan_folder(layout, extras, target, folder);
  std::list<OutputFile> files = write_files(planned, path, read, stored_size(layout), progress);
  folder.remove_old_indexes();
  for (OutputFile& file : files) file.commit();
  std::set<std::string> names;
  for (const PlannedFile& file : planned) names.insert(file.path.lexically_relative(path));
  folder.remove_old_weights(names);
  folder.warn_of_old_files(names);
}

}  // namespace towline
