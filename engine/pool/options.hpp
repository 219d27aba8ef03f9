#pragma once

#include <memory>
#include <optional>
#include <string>

#include <towline/common/progress.hpp>
#include <towline/transport/event.hpp>

namespace towline {

struct PublishOptions {
  /// How many nodes hold each extent.
  uint64_t replicas = 1;
  /// Once the new version is listed, all but this many of the name's newest are removed.
  std::optional<uint64_t> keep = {};
  /// Compares checksums with each node. After a difference, nothing is published.
  bool checksum = false;
  /// Counts the bytes of every replica.
  std::shared_ptr<Progress> progress = {};
  /// The publish returns once the version is on its holders' disks, and it stays there.
  bool durable = false;
  /// With one replica, the nodes make a second copy in the background while they have room for it.
  bool spare_copy = true;
};

/// For a read from a pool.
struct ReadOptions {
  /// Nothing moves before this has ended.
  std::optional<Event> after = {};
  /// Compares checksums with each node. What differs is read from another replica, and with none
  /// left the read ends in ChecksumError.
  bool checksum = false;
  std::shared_ptr<Progress> progress = {};
  /// Whether these bytes will not be read again, as in PlannedTransfer.
  bool once = false;
};

/// For saving a version to a folder.
struct SaveOptions {
  /// With it, the tensors go into shards of at most this many bytes, with an index.
  std::optional<uint64_t> max_shard_size = {};
  /// With one, such as "fp16", the weights take that variant's names and replace only its files.
  std::string variant = {};
  std::shared_ptr<Progress> progress = {};
};

}  // namespace towline
