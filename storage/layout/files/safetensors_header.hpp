#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <towline/storage/layout/layout.hpp>

// This header parses and writes the JSON of safetensors files and shard indexes. ShardFile and the
// checkpoint writer call it. It does no I/O and has no shared state, so any thread may use it.

namespace towline {

/// The contents of the JSON header at the start of a safetensors file.
struct SafetensorsHeader {
  /// The safetensors format limits a header to this many bytes.
  static constexpr uint64_t kMaxSize = 100'000'000;

  /// The tensors are in the header's order. Views are row-major, and offsets count from the start
  /// of the data.
  std::vector<Layout::Entry> tensors;
  /// Maps the name of each tensor that was tied when saved to the name that it was tied to. Both
  /// tensors are in the checkpoint.
  std::map<std::string, std::string> ties;
  /// The metadata other than the ties. `serialize` adds the format "pt" if none is stated.
  std::map<std::string, std::string> metadata = {};

  /// Throws FormatError unless `json` describes exactly `data_size` bytes.
  static SafetensorsHeader parse(std::string_view json, uint64_t data_size);

  /// Returns the JSON, padded so that the data is aligned. Throws InvalidArgumentError for a tensor
  /// that the format cannot hold.
  std::string serialize() const;
};

/// The tensor names of a shard index, each with its file's name, in the index's order.
using ShardIndex = std::vector<std::pair<std::string, std::string>>;

/// Throws FormatError for anything but an index whose files are all inside its folder.
ShardIndex parse_shard_index(std::string_view json);
std::string serialize_shard_index(const ShardIndex& index, uint64_t total_size);

}  // namespace towline
