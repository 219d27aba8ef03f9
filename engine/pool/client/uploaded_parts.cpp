#include <algorithm>

#include <towline/engine/pool/client/uploaded_parts.hpp>

namespace towline::pooling {

UploadedParts::UploadedParts(PoolClient& client, std::string name, const PublishOptions& options)
    : client_(client),
      name_(std::move(name)),
      options_{.keep = options.keep,
               .checksum = options.checksum,
               .progress = options.progress,
               .spare_copy = false} {}

std::vector<VersionRecord> UploadedParts::records() const {
  std::vector<VersionRecord> listed;
  listed.reserve(drafts_.size());
  for (const auto& draft : drafts_) listed.push_back(draft->extent_map().record());
  return listed;
}

std::vector<uint64_t> UploadedParts::store(std::span<const Layout::Entry* const> entries,
                                           const Memory& from) {
  const auto size_of = [](const Layout::Entry* entry) {
    return align_up(entry->view.numel() * entry->view.dtype.size(), kAlignment);
  };
  uint64_t size = 0;
  for (const Layout::Entry* entry : entries) size += size_of(entry);
  std::vector<uint64_t> offsets(entries.size());
  if (size == 0) return offsets;
  if (drafts_.empty() || used_ + size > drafts_.back()->extent_map().record().info.nbytes) {
    // The drafts grow with the total, so that there are few of them and little room is wasted.
    const uint64_t room = std::max(size, std::clamp(total_ / 4, 64 * kKiB, kGiB));
    const Layout bytes({{"", View::contiguous({}, {static_cast<int64_t>(room)})}});
    drafts_.push_back(std::make_unique<VersionDraft>(client_, name_, bytes, 1, options_));
    used_ = 0;
    total_ += room;
  }
  Plan plan;
  for (size_t index = 0; index < entries.size(); ++index) {
    const View& view = entries[index]->view;
    if (view.numel() == 0) continue;
    plan.add(view, View::contiguous(view.dtype, view.shape, used_));
    offsets[index] = (drafts_.size() - 1) * kBufferSpacing + used_;
    used_ += size_of(entries[index]);
  }
  write_draft(client_.peers(), drafts_.back()->extent_map(), plan, from, options_);
  return offsets;
}

}  // namespace towline::pooling
