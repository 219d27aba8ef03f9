#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/engine/pool/protocol/extent_map.hpp>
#include <towline/engine/pool/protocol/version_layout.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/files/checkpoint_names.hpp>
#include <towline/storage/layout/files/safetensors_header.hpp>

namespace towline::pooling {
namespace {

// The first byte keeps these names apart from those of tensors.
constexpr std::string_view kStemEntry = "\001stem/";
constexpr std::string_view kMetadataEntry = "\001metadata";
constexpr std::string_view kFileEntry = "\001file/";

/// Nearly every checkpoint has just this metadata, so a version omits the entry for it.
std::map<std::string, std::string> usual_metadata() { return {{"format", "pt"}}; }

struct MetadataPair {
  std::string key;
  std::string value;
};

}  // namespace

CheckpointImage::CheckpointImage(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {
  std::vector<Layout::Entry> entries = checkpoint_.layout().entries();
  const auto attach = [&](std::string name, std::string_view contents) {
    const uint64_t offset = contents.empty() ? 0 : checkpoint_.layout().nbytes() + tail_.size();
    entries.push_back({std::move(name), View::contiguous({}, {std::ssize(contents)}, offset)});
    tail_ += contents;
  };
  attach(text(kStemEntry, checkpoint_.stem()), {});
  if (checkpoint_.metadata() != usual_metadata()) {
    Trailing<MetadataPair> pairs;
    for (const auto& [key, value] : checkpoint_.metadata()) pairs.push_back({key, value});
    attach(std::string(kMetadataEntry), encode(pairs));
  }
  for (const auto& [name, contents] : checkpoint_.files()) attach(text(kFileEntry, name), contents);
  layout_ = Layout(std::move(entries));
}

void CheckpointImage::read(Region part, const Memory& into, Progress* progress) const {
  const uint64_t tail_start = checkpoint_.layout().nbytes();
  const uint64_t split = std::clamp(tail_start, part.start, part.end());
  checkpoint_.read(plan_range(part.start, 0, split - part.start), into, false, progress);
  if (split == part.end()) return;
  const auto rest = std::as_bytes(std::span(tail_)).subspan(split - tail_start, part.end() - split);
  std::ranges::copy(rest, into.spans()[0].data + (split - part.start));
}

VersionLayout VersionLayout::of(Layout whole, uint64_t tensors) {
  const std::span entries = whole.entries();
  if (tensors == entries.size()) return {std::make_shared<const Layout>(std::move(whole)), {}};
  if (tensors > entries.size()) throw FormatError("its layout lacks some of its tensors");
  VersionLayout layout{
      std::make_shared<const Layout>(std::vector(entries.begin(), entries.begin() + tensors)), {}};
  uint64_t total = 0;
  for (const auto& [name, view] : entries.subspan(tensors)) {
    const Region region = layout.attachments[name] = view.region();
    total += region.size;
    if (total > kMaxCarriedBytes + SafetensorsHeader::kMaxSize) {
      throw FormatError("its files and metadata are larger than any checkpoint's");
    }
  }
  return layout;
}

std::string VersionLayout::stem() const {
  for (const auto& [name, region] : attachments) {
    if (!name.starts_with(kStemEntry)) continue;
    std::string stem = name.substr(kStemEntry.size());
    if (stem.empty() || is_known_stem(stem)) return stem;
    throw FormatError(quote(stem), " is not a name for weights");
  }
  return {};
}

std::map<std::string, std::string> VersionLayout::metadata(const ReadRegion& fetch) const {
  if (attachments.empty()) return {};
  const auto found = attachments.find(std::string(kMetadataEntry));
  if (found == attachments.end()) return usual_metadata();
  std::map<std::string, std::string> pairs;
  for (auto& [key, value] : decode<Trailing<MetadataPair>>(fetch(found->second))) {
    pairs[key] = std::move(value);
  }
  return pairs;
}

std::map<std::string, std::string> VersionLayout::files(const ReadRegion& fetch) const {
  std::map<std::string, std::string> contents;
  for (const auto& [entry, region] : attachments) {
    if (!entry.starts_with(kFileEntry)) continue;
    const std::string name = entry.substr(kFileEntry.size());
    check_carried(name, contents[name] = fetch(region));
  }
  return contents;
}

}  // namespace towline::pooling
