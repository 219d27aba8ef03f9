#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// What the JSON at the start of a safetensors file says.
struct SafetensorsHeader {
  /// The format's own limit.
  static constexpr uint64_t kMaxSize = 100'000'000;

  /// In the header's order. Views are row-major, and offsets count from the start of the data.
  std::vector<Layout::Entry> tensors;
  /// Tensors that were one with another when saved, and that other's name. Both are in the file.
  std::map<std::string, std::string> ties;
  /// The rest of the metadata. `serialize` adds the format "pt" if it states none.
  std::map<std::string, std::string> metadata = {};

  /// Throws FormatError unless `json` describes exactly `data_size` bytes.
  static SafetensorsHeader parse(std::string_view json, uint64_t data_size);

  /// The JSON, padded so that the data is aligned. Throws for what the format cannot hold.
  std::string serialize() const;
};

/// The tensor names of a shard index, each with its file's name, in the index's order.
using ShardIndex = std::vector<std::pair<std::string, std::string>>;

/// Throws FormatError for anything but an index whose files are all inside its folder.
ShardIndex parse_shard_index(std::string_view json);
std::string serialize_shard_index(const ShardIndex& index, uint64_t total_size);

}  // namespace towline
