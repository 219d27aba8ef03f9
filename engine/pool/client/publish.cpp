#include <algorithm>
#include <utility>

#include <towline/common/steps.hpp>
#include <towline/engine/pool/client/assembly.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/client/hand_over.hpp>

namespace towline {
namespace {

using pooling::ShardManifest;
using pooling::VersionDraft;

TensorSet as_tensor(std::string_view bytes) {
  TensorSet tensor = TensorSet::of_bytes(Memory(Allocation::create(bytes.size())));
  std::ranges::copy(std::as_bytes(std::span(bytes)), tensor.bytes("").begin());
  return tensor;
}

std::string_view as_text(const TensorSet& tensor) {
  const std::span bytes = tensor.bytes("");
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Returns rank 0's `bytes` on every rank.
std::string broadcast_bytes(const Group& group, std::string_view bytes) {
  const TensorSet size = as_tensor(encode<uint64_t>(bytes.size()));
  group.broadcast(size, 0);
  const TensorSet told =
      group.rank() == 0
          ? as_tensor(bytes)
          : TensorSet::of_bytes(Memory(Allocation::create(decode<uint64_t>(as_text(size)))));
  group.broadcast(told, 0);
  return std::string(as_text(told));
}

/// Throws unless every tensor was written. It compares ranges and not totals, so that a tensor
/// written twice does not stand in for another.
void check_written(const Layout& layout, std::vector<Region> written) {
  written = merge_regions(std::move(written));
  for (const auto& [name, view] : layout.entries()) {
    const Region region = view.region();
    const auto after = std::ranges::upper_bound(written, region.start, {}, &Region::start);
    if (region.size != 0 && (after == written.begin() || !std::prev(after)->contains(region))) {
      throw InvalidArgumentError("tensor ", quote(name),
                                 " was never written, so nothing is published");
    }
  }
}

}  // namespace

VersionInfo Pool::publish(const std::string& name, const TensorSet& tensors,
                          const PublishOptions& options) const {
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
  VersionInfo info;
  group.run([&] {
    group.agree(text("publish ", quote(name), " with ", options.replicas, " replicas, keeping ",
                     options.keep ? std::to_string(*options.keep) : "all",
                     options.durable ? ", durably" : ""));
    const ShardManifest mine = ShardManifest::of(shards.shared_layout(), positions);
    std::vector<ShardManifest> manifests;
    for (const TensorSet& each : group.gather(as_tensor(mine.serialize()), 0)) {
      manifests.push_back(ShardManifest::parse(as_text(each)));
    }
    std::optional<VersionDraft> draft;
    std::string sent;
    if (group.rank() == 0) {
      auto assembly = pooling::AssembledShards::of(manifests);
      draft.emplace(*client_, name, assembly.layout, assembly.layout.entries().size(), options);
      sent = encode(pooling::DraftAssignment{draft->extent_map().record(), std::move(assembly)});
    }

    const auto [record, assembly] = decode<pooling::DraftAssignment>(broadcast_bytes(group, sent));
    write_draft(client_->peers(), pooling::ExtentMap(record),
                assembly.plan_writes(mine, group.rank()), shards.memory(), options);
    group.barrier();

    info = record.info;
    const uint64_t number = draft ? draft->commit().version : 0;
    info.version = decode<uint64_t>(broadcast_bytes(group, encode(number)));
  });
  return info;
}

}  // namespace towline
