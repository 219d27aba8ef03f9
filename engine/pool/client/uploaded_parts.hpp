#pragma once

#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/client/part_store.hpp>

namespace towline::pooling {

/// Keeps a version's parts in the pool, in drafts that are never listed. The nodes then compose the
/// version from those, and free them once this object is destroyed.
class UploadedParts final : public PartStore {
 public:
  /// `client` must outlive it.
  UploadedParts(PoolClient& client, std::string name, const PublishOptions& options);

  /// Returns the record of each buffer.
  std::vector<VersionRecord> records() const;

 private:
  std::vector<uint64_t> store(std::span<const Layout::Entry* const> entries,
                              const Memory& from) override;

  PoolClient& client_;
  const std::string name_;
  const PublishOptions options_;
  std::vector<std::unique_ptr<VersionDraft>> drafts_;
  /// The bytes that are used of the last draft, and that all of the drafts have.
  uint64_t used_ = 0;
  uint64_t total_ = 0;
};

}  // namespace towline::pooling
