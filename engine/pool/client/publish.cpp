#include <algorithm>
#include <utility>

#include <towline/common/steps.hpp>
#include <towline/engine/pool/client/assembly.hpp>
#include <towline/engine/pool/client/publish.hpp>

namespace towline::pooling {
namespace {

TensorSet as_tensor(std::string_view bytes) {
  TensorSet tensor = TensorSet::of_bytes(Memory(Allocation::create(bytes.size())));
  std::ranges::copy(std::as_bytes(std::span(bytes)), tensor.bytes("").begin());
  return tensor;
}

std::string_view as_text(const TensorSet& tensor) {
  const std::span bytes = tensor.bytes("");
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Rank 0's `bytes`.
std::string from_first(const Group& group, std::string_view bytes) {
  const TensorSet size = as_tensor(Encoder().put<uint64_t>(bytes.size()).take());
  group.broadcast(size, 0);
  const TensorSet told =
      group.rank() == 0
          ? as_tensor(bytes)
          : TensorSet::of_bytes(Memory(Allocation::create(Decoder(as_text(size)).get<uint64_t>())));
  group.broadcast(told, 0);
  return std::string(as_text(told));
}

/// By ranges, so that a tensor written twice does not stand in for another.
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

VersionInfo publish_in_parts(Client& client, const std::string& name, const Layout& layout,
                             const std::function<void(const Pool::Write&)>& write_all,
                             const PublishOptions& options) {
  const Layout packed = pack_layout(layout);
  Draft draft(client, name, packed, packed.entries().size(), options);
  std::vector<Region> written;
  write_all([&](const TensorSet& part) {
    write_draft(client.roster(), draft.spread(), plan_copy(part.layout(), packed, Wanted::kSource),
                part.memory(), options);
    for (const Layout::Entry& entry : part.layout().entries()) {
      // A lone tensor needs no name.
      const Layout::Entry* found = packed.find(entry.name);
      written.push_back((found != nullptr ? *found : packed.entries().front()).view.region());
    }
  });
  check_written(packed, std::move(written));
  return draft.commit();
}

VersionInfo publish_checkpoint(Client& client, const std::string& name,
                               const Checkpoint& checkpoint, PublishOptions options) {
  constexpr uint64_t kBufferBytes = 32 * kMiB;
  const CheckpointImage image(checkpoint);
  const uint64_t size = image.layout().nbytes();
  // It is counted here, since each write knows the total of its own part only.
  const std::shared_ptr<Progress> progress = std::exchange(options.progress, nullptr);
  Draft draft(client, name, image.layout(), image.tensors(), options);
  if (progress) progress->total += size * options.replicas;
  const Memory buffer(Allocation::create(std::min(size, kBufferBytes)));
  const auto send = [&](uint64_t offset, uint64_t length) {
    image.read({offset, length}, buffer);
    Plan plan;
    plan.add({0, offset, length});
    write_draft(client.roster(), draft.spread(), plan, buffer, options);
    if (progress) progress->done += length * options.replicas;
  };
  in_steps(size, nullptr, send, kBufferBytes);
  return draft.commit();
}

VersionInfo publish_shards(Client& client, const std::string& name, const TensorSet& shards,
                           const Positions& positions, const Group& group,
                           const PublishOptions& options) {
  VersionInfo info;
  group.run([&] {
    group.agree(text("publish ", quote(name), " with ", options.replicas, " replicas, keeping ",
                     options.keep ? std::to_string(*options.keep) : "all",
                     options.durable ? ", durably" : ""));
    const Manifest mine = Manifest::of(shards.shared_layout(), positions);
    std::vector<Manifest> manifests;
    for (const TensorSet& each : group.gather(as_tensor(mine.serialize()), 0)) {
      manifests.push_back(Manifest::parse(as_text(each)));
    }
    std::optional<Draft> draft;
    Encoder orders;
    if (group.rank() == 0) {
      const Assembly assembly = Assembly::of(manifests);
      draft.emplace(client, name, assembly.layout, assembly.layout.entries().size(), options);
      orders.put_string(draft->spread().record().serialize())
          .put_string(assembly.layout.serialize());
      for (const std::string& duties : assembly.duties) orders.put_string(duties);
    }

    const std::string told = from_first(group, orders.take());
    Decoder in(told);
    const ExtentMap spread(Record::parse(in.get_string()));
    const Layout whole = Layout::parse(in.get_string());
    for (int rank = 0; rank < group.rank(); ++rank) in.get_string();
    write_draft(client.roster(), spread, plan_duties(mine, in.get_string(), whole), shards.memory(),
                options);
    group.barrier();

    info = spread.record().info;
    const uint64_t number = draft ? draft->commit().version : 0;
    info.version = Decoder(from_first(group, Encoder().put(number).take())).get<uint64_t>();
  });
  return info;
}

}  // namespace towline::pooling
