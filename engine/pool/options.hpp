#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include <towline/common/progress.hpp>
#include <towline/transport/event.hpp>

namespace towline {

class Weights;

struct PublishOptions {
  /// How many nodes hold each extent.
  uint64_t replicas = 1;
  /// Once the new version is listed, all but this many of the name's newest are removed.
  std::optional<uint64_t> keep = {};
  /// If true, checksums are compared with each node, and any difference fails the publish.
  bool checksum = false;
  /// This counts the bytes that have been written, over all replicas.
  std::shared_ptr<Progress> progress = {};
  /// If true, the publish returns only once the version is on its holders' disks, and they keep it
  /// there.
  bool durable = false;
  /// If true and `replicas` is 1, the nodes make a second copy in the background while they have
  /// room for it.
  bool spare_copy = true;
  /// If true, a reloader that holds an earlier version gets only the changes. Where that is faster,
  /// the publisher sends only changes too. It then keeps a copy of what it published, on the same
  /// devices, until it publishes the name without `delta` or its client closes.
  bool delta = false;
  /// Notes on the version, of at most 4 KiB in all.
  std::map<std::string, std::string> tags = {};
  /// If this is set, the version has all of the base's tensors and files, but for the tensors that
  /// are given. The base's bytes do not pass through the publisher.
  std::shared_ptr<const Weights> base = {};
};

/// The options of a read from a pool.
struct ReadOptions {
  /// No byte moves before this event has ended.
  std::optional<Event> after = {};
  /// If true, checksums are compared with each node. Bytes that differ are read from another
  /// replica, and the read ends in ChecksumError if no replica is left.
  bool checksum = false;
  std::shared_ptr<Progress> progress = {};
  /// True if these bytes will not be read again. It is passed on as `PlannedTransfer::once`.
  bool once = false;
};

/// The options for saving a version to a folder.
struct SaveOptions {
  /// If this is set, the tensors go into shards of at most this many bytes, with an index file.
  std::optional<uint64_t> max_shard_size = {};
  /// If a variant such as "fp16" is given, the weights take that variant's file names, and only
  /// that variant's files are replaced.
  std::string variant = {};
  std::shared_ptr<Progress> progress = {};
};

}  // namespace towline
