#include <algorithm>

#include <towline/common/debug.hpp>
#include <towline/engine/pool/client/based_layout.hpp>
#include <towline/engine/pool/client/pinned_version.hpp>
#include <towline/engine/pool/client/publication.hpp>
#include <towline/engine/pool/client/published_copy.hpp>
#include <towline/engine/pool/client/publishers.hpp>
#include <towline/engine/pool/client/read_changes.hpp>
#include <towline/engine/pool/client/uploaded_parts.hpp>
#include <towline/engine/pool/protocol/change_costs.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>

namespace towline::pooling {
namespace {

/// What each rank tells rank 0.
struct RankReport {
  ShardManifest manifest;
  std::vector<VersionRecord> uploaded;
};

class PublishRun {
 public:
  PublishRun(PoolClient& client, const std::string& name, const Pool::Parts& parts,
             const Group* group, const PublishOptions& options)
      : client_(client), name_(name), parts_(parts), ranks_(group), options_(options) {}

  VersionInfo run() {
    check_publish(client_, name_, options_);
    choose_store();
    PartStore* store = copy_ ? static_cast<PartStore*>(copy_.get()) : uploaded_.get();
    if (store != nullptr) {
      parts_.write_all(
          [&](const TensorSet& part, const Positions& where) { store->add(part, where); });
    }
    const RankReport mine{store != nullptr ? store->take_manifest()
                                           : ShardManifest::of(parts_.layout, parts_.positions),
                          uploaded_ ? uploaded_->records() : std::vector<VersionRecord>()};
    if (store != nullptr && parts_.layout) check_all_given(*mine.manifest.layout);
    std::vector<RankReport> reports;
    for (const std::string& each : ranks_.gather(encode(mine)))
      reports.push_back(decode<RankReport>(each));
    const auto assigned = decode<DraftAssignment>(
        ranks_.broadcast(ranks_.rank() == 0 ? encode(make_draft(reports)) : ""));

    const ExtentMap extent_map(assigned.draft);
    if (copy_) {
      const Plan plan = assigned.assembly.plan_writes(mine.manifest, ranks_.rank());
      note_rate(copy_->send(client_.peers(), extent_map, plan, assigned.takes_changes, options_));
    } else if (!uploaded_) {
      write_directly(extent_map, assigned.assembly, mine.manifest);
    }
    ranks_.barrier();
    // The uploaded parts go first, so that the commit's sweep frees them.
    uploaded_ = nullptr;
    VersionInfo info = assigned.draft.info;
    info.version =
        decode<uint64_t>(ranks_.broadcast(encode<uint64_t>(draft_ ? draft_->commit().version : 0)));
    if (copy_) {
      copy_->finish(assigned.draft);
      client_.keep_published_copy(name_, std::move(copy_));
    }
    return info;
  }

 private:
  void choose_store() {
    if (!options_.base) copy_ = client_.take_published_copy(name_);
    uint64_t rate = 0;
    bool compares = options_.delta && !options_.base && !options_.checksum;
    if (compares) {
      rate = client_.write_rate();
      if (rate == 0) {
        std::set<std::string> addresses;
        for (const NodeRecord& node : client_.directory().nodes()) addresses.insert(node.address);
        rate = slowest_rate(client_.peers(), addresses);
      }
      // The ranks decide together, since a tensor with one dense shard must be read densely.
      // Changes cost twice a comparison here, because the nodes must first copy the last version.
      compares = ranks_.any(is_worth_comparing(2 * rate, parts_.on_device));
    }
    if (!compares) {
      copy_ = nullptr;
      if (options_.base || !parts_.layout)
        uploaded_ = std::make_unique<UploadedParts>(client_, name_, options_);
      return;
    }
    if (!copy_) copy_ = std::make_shared<PublishedCopy>();
    copy_->begin(rate);
  }

  void check_all_given(const Layout& given) const {
    for (const auto& [name, view] : parts_.layout->entries()) {
      if (given.find(name) == nullptr) throw_never_written(name);
    }
  }

  void note_rate(uint64_t rate) {
    if (rate != 0) client_.note_write_rate(rate);
  }

  DraftAssignment make_draft(std::span<const RankReport> reports) {
    std::vector<ShardManifest> manifests;
    for (const RankReport& report : reports) manifests.push_back(report.manifest);
    AssembledShards assembly = AssembledShards::of(manifests);
    uint64_t tensors = assembly.layout.entries().size();
    if (tensors == 0 && !parts_.layout) {
      throw InvalidArgumentError(
          "the iterator gave no tensors, so nothing is published (has it been used up?)");
    }
    DraftOrigin origin;
    if (options_.base) tensors = lay_over_base(assembly.layout, origin);
    for (size_t rank = 0; uploaded_ && rank < reports.size(); ++rank) {
      for (const auto& [buffer, plan] :
           PartStore::split_by_buffer(assembly.plan_writes(manifests[rank], rank))) {
        origin.sources.push_back({reports[rank].uploaded.at(buffer), plan.runs()});
      }
    }
    const bool takes_changes = copy_ && begin_from_copied_version(assembly.layout);
    if (!takes_changes)
      draft_ = std::make_unique<VersionDraft>(client_, name_, assembly.layout, tensors, options_,
                                              origin);
    return {draft_->extent_map().record(), takes_changes, std::move(assembly)};
  }

  /// Makes `layout` that of the base with its tensors replaced, and returns the number of tensors.
  uint64_t lay_over_base(Layout& layout, DraftOrigin& origin) const {
    const auto& base = dynamic_cast<const PinnedVersion&>(*options_.base);
    VersionRecord record = base.extent_map().get()->record();
    if (auto listed = client_.directory().find(record.info.name, record.content)) {
      record = std::move(*listed);
    } else if (&base.client() != &client_) {
      throw InvalidArgumentError("the base, ", base.describe(), ", is not in this pool");
    }
    const Layout whole = Layout::parse(base.client().find_layout(base.extent_map()));
    BasedLayout based = lay_over(whole, record.info.tensors, layout);
    layout = std::move(based.layout);
    ShareSource& kept = origin.sources.emplace_back(record, std::vector<Run>(), true);
    for (const auto& [start, size] : based.kept) kept.runs.push_back({start, start, size});
    origin.beside = std::move(record);
    return based.tensors;
  }

  /// Makes the draft a copy of the version that this rank published last. Returns false if that is
  /// gone or has another layout, or the nodes cannot copy it.
  bool begin_from_copied_version(const Layout& layout) {
    Directory& directory = client_.directory();
    const std::optional<VersionRecord> last = directory.find(name_, copy_->content());
    if (!last || last->layout_digest != digest_of(layout.serialize()) ||
        fewest_copies(live_part(*last, directory.nodes()), last->whole()) == 0) {
      return false;
    }
    const DraftOrigin origin{
        last, last->content, {{*last, plan_range(0, 0, last->info.nbytes).runs()}}, true};
    const Status begun = attempt_unless_interrupted([&] {
      draft_ = std::make_unique<VersionDraft>(client_, name_, layout, layout.entries().size(),
                                              options_, origin);
    });
    if (!begun.ok()) TOWLINE_DEBUG("publishing ", quote(name_), " densely: ", begun.message());
    return begun.ok();
  }

  void write_directly(const ExtentMap& extent_map, const AssembledShards& assembly,
                      const ShardManifest& mine) {
    std::vector<bool> is_written(mine.layout->entries().size());
    uint64_t bytes = 0;
    Duration time{};
    parts_.write_all([&](const TensorSet& part, const Positions& /*known*/) {
      const Plan plan = assembly.plan_part(mine, ranks_.rank(), part.layout(), is_written);
      const auto began = Clock::now();
      write_draft(client_.peers(), extent_map, plan, part.memory(), options_);
      time += Clock::now() - began;
      bytes += plan.nbytes() * options_.replicas;
    });
    if (const auto missing = std::ranges::find(is_written, false); missing != is_written.end()) {
      throw_never_written(mine.layout->entries()[missing - is_written.begin()].name);
    }
    note_rate(measured_rate(bytes, time));
  }

  PoolClient& client_;
  const std::string& name_;
  const Pool::Parts& parts_;
  const Publishers ranks_;
  const PublishOptions& options_;
  /// At most one of these two is set.
  std::shared_ptr<PublishedCopy> copy_;
  std::unique_ptr<UploadedParts> uploaded_;
  /// Only rank 0 has the draft.
  std::unique_ptr<VersionDraft> draft_;
};

}  // namespace

void throw_never_written(const std::string& tensor) {
  throw InvalidArgumentError("tensor ", quote(tensor),
                             " was never written, so nothing is published");
}

VersionInfo publish_parts(PoolClient& client, const std::string& name, const Pool::Parts& parts,
                          const Group* group, const PublishOptions& options) {
  PublishRun publication(client, name, parts, group, options);
  if (group == nullptr) return publication.run();
  std::string tags;
  for (const auto& [key, value] : options.tags) tags += text(", ", quote(key), ": ", quote(value));
  VersionInfo info;
  group->run([&] {
    group->agree(text(
        "publish ", quote(name), parts.layout ? "" : " from an iterator", " with ",
        options.replicas, " replicas, keeping ",
        options.keep ? std::to_string(*options.keep) : "all", options.durable ? ", durably" : "",
        options.delta ? ", as a delta" : "", options.checksum ? ", with checksums" : "",
        options.base ? text(", based on version ", options.base->info().version) : "", tags));
    info = publication.run();
  });
  return info;
}

}  // namespace towline::pooling
