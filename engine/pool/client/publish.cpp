#include <algorithm>
#include <utility>

#include <towline/common/steps.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/client/hand_over.hpp>
#include <towline/engine/pool/client/publication.hpp>

namespace towline {
namespace {

using pooling::VersionDraft;

Pool::Parts all_at_once(const TensorSet& tensors, const Positions& positions) {
  return {[&](const Pool::Parts::WriteShards& write) { write(tensors, positions); },
          tensors.shared_layout(), positions, tensors.memory().on_device()};
}

/// Throws unless every tensor was written. It compares ranges and not totals, so that a tensor
/// written twice does not stand in for another.
void check_written(const Layout& layout, std::vector<Region> written) {
  written = merge_regions(std::move(written));
  for (const auto& [name, view] : layout.entries()) {
    const Region region = view.region();
    const auto after = std::ranges::upper_bound(written, region.start, {}, &Region::start);
    if (region.size != 0 && (after == written.begin() || !std::prev(after)->contains(region))) {
      pooling::throw_never_written(name);
    }
  }
}

}  // namespace

VersionInfo Pool::publish(const std::string& name, const TensorSet& tensors,
                          const PublishOptions& options) const {
  if (options.delta || options.base)
    return publish(name, all_at_once(tensors, {}), nullptr, options);
  client_->take_published_copy(name);
  const Layout packed = pack_layout(tensors.layout());
  VersionDraft draft(*client_, name, packed, packed.entries().size(), options);
  const Plan plan = plan_copy(tensors.layout(), packed, TensorsOf::kSource);
  const std::set<uint32_t> handed_over =
      hand_over_shares(client_->peers(), draft.extent_map(), plan, tensors.memory(), options);
  write_draft(client_->peers(), draft.extent_map(), plan, tensors.memory(), options, handed_over);
  return draft.commit();
}

VersionInfo Pool::publish(const std::string& name, const Layout& layout,
                          const std::function<void(const Write&)>& write_all,
                          const PublishOptions& options) const {
  const Layout packed = pack_layout(layout);
  if (options.delta || options.base) {
    const auto write_parts = [&](const Parts::WriteShards& write) {
      write_all([&](const TensorSet& part) { write(part, {}); });
    };
    return publish(name, {write_parts, std::make_shared<const Layout>(packed.entries())}, nullptr,
                   options);
  }
  client_->take_published_copy(name);
  VersionDraft draft(*client_, name, packed, packed.entries().size(), options);
  std::vector<Region> written;
  write_all([&](const TensorSet& part) {
    write_draft(client_->peers(), draft.extent_map(),
                plan_copy(part.layout(), packed, TensorsOf::kSource), part.memory(), options);
    for (const Layout::Entry& entry : part.layout().entries()) {
      // A lone tensor needs no name.
      const Layout::Entry* found = packed.find(entry.name);
      written.push_back((found != nullptr ? *found : packed.entries().front()).view.region());
    }
  });
  check_written(packed, std::move(written));
  return draft.commit();
}

VersionInfo Pool::publish(const std::string& name, const Checkpoint& checkpoint,
                          const PublishOptions& options) const {
  constexpr uint64_t kBufferBytes = 32 * kMiB;
  if (options.base)
    throw InvalidArgumentError("a checkpoint is a whole version, and takes no base");
  const pooling::CheckpointImage image(checkpoint);
  const uint64_t size = image.layout().nbytes();
  // Progress is counted here, since each write knows only the total of its own part.
  PublishOptions uncounted = options;
  const std::shared_ptr<Progress> progress = std::exchange(uncounted.progress, nullptr);
  VersionDraft draft(*client_, name, image.layout(), image.tensors(), uncounted);
  if (progress) progress->total += size * options.replicas;
  const Memory buffer(Allocation::create(std::min(size, kBufferBytes)));
  const auto send = [&](uint64_t offset, uint64_t length) {
    image.read({offset, length}, buffer);
    write_draft(client_->peers(), draft.extent_map(), pooling::plan_range(0, offset, length),
                buffer, uncounted);
    if (progress) progress->done += length * options.replicas;
  };
  in_steps(size, nullptr, send, kBufferBytes);
  return draft.commit();
}

VersionInfo Pool::publish(const std::string& name, const TensorSet& shards,
                          const Positions& positions, const Group& group,
                          const PublishOptions& options) const {
  return publish(name, all_at_once(shards, positions), &group, options);
}

VersionInfo Pool::publish(const std::string& name, const Parts& parts, const Group* group,
                          const PublishOptions& options) const {
  return pooling::publish_parts(*client_, name, parts, group, options);
}

}  // namespace towline
