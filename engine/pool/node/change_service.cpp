#include <algorithm>
#include <cstring>

#include <towline/common/parallel.hpp>
#include <towline/engine/pool/node/change_service.hpp>
#include <towline/storage/layout/changes/change_adder.hpp>

namespace towline::pooling {
namespace {

using VersionDeltas = std::span<const std::shared_ptr<VersionDelta>>;

/// Returns the steps from `since` to the log's version, or none if the log does not go back to it.
VersionDeltas steps_since(const ChangeLog& log, ContentId since) {
  const auto oldest = std::ranges::find(log.steps, since, &VersionDelta::from);
  return oldest == log.steps.end() ? VersionDeltas() : VersionDeltas(log.steps.begin(), oldest + 1);
}

/// Answers queries, on one thread. It keeps its buffers from one to the next.
class ChangePicker {
 public:
  std::optional<std::vector<ChangeBlock>> answer(const WantedChanges& wanted, VersionDeltas steps,
                                                 const VersionRecord& record,
                                                 const ResidentExtents& resident) {
    if (steps.empty()) return std::nullopt;
    wanted_ = &wanted;
    picked_.clear();
    cost_ = 0;
    uint64_t bytes = 0;
    for (const Run& run : wanted.runs) bytes += run.size * run.count;
    // Each change costs a few bytes at least, so no client has a use for more than this.
    most_ = std::min(wanted.most, bytes + 64);
    for (std::span rest = wanted.runs; !rest.empty(); rest = rest.subspan(runs_.size())) {
      const uint64_t extent = rest[0].source / record.extent_size;
      extent_ = extent_region(record, extent);
      runs_ = {rest.begin(), std::ranges::find_if_not(rest, [&](const Run& run) {
                 return extent_.contains(source_range(run));
               })};
      if (runs_.empty()) throw FormatError("a run of a query leaves its extent");
      resident_ = resident.find(extent);
      for (const std::shared_ptr<VersionDelta>& step : steps) {
        const auto pick_all = [this](const ExtentChanges& changes) { return pick(changes); };
        if (!step->visit(extent, pick_all)) return std::nullopt;
      }
    }
    return std::move(picked_);
  }

 private:
  bool is_wanted(Region region) const {
    return std::ranges::any_of(runs_,
                               [&](const Run& run) { return region.overlaps(source_range(run)); });
  }

  /// These two return false if the reader should read densely.
  bool pick(const ExtentChanges& changes) {
    const auto is_read = [this](Region region) { return is_wanted(region); };
    if (std::ranges::any_of(changes.rewritten, is_read)) return false;
    return std::ranges::all_of(changes.blocks, [this](const ChangeBlock& block) {
      return !is_wanted(block.region) || pick(block);
    });
  }

  bool pick(const ChangeBlock& block) {
    if (block.width != wanted_->width) return false;
    const size_t first = picked_.size();
    const Run& run = runs_[0];
    if (wanted_->values == ChangeValues::kDifferences && runs_.size() == 1 && run.count == 1 &&
        source_range(run).contains(block.region)) {
      // The codes hold only gaps, so a block that is copied whole needs no decoding.
      picked_.emplace_back(block).region.start += run.destination - run.source;
    } else if (!pick_some(block)) {
      return false;
    }
    // Each block costs as much as a few changes do.
    for (const ChangeBlock& each : std::span(picked_).subspan(first)) cost_ += each.count + 8;
    return cost_ <= most_;
  }

  bool pick_some(const ChangeBlock& block) {
    const bool takes_bits = wanted_->values == ChangeValues::kNewBits;
    if (takes_bits && resident_ == nullptr) return false;
    decode_changes(block, extent_.end(), decoded_);
    moved_.clear();
    sources_.clear();
    if (!move_changes(decoded_, block.width, runs_, moved_, takes_bits ? &sources_ : nullptr))
      return false;
    for (size_t index = 0; index < sources_.size(); ++index) {
      moved_[index].value = 0;
      std::memcpy(&moved_[index].value, resident_->data + (sources_[index] - extent_.start),
                  block.width);
    }
    encode_changes(moved_, block.width, wanted_->values, picked_);
    return true;
  }

  const WantedChanges* wanted_ = nullptr;
  std::vector<ChangeBlock> picked_;
  uint64_t cost_ = 0;
  uint64_t most_ = 0;
  /// These three are for the extent in hand.
  Region extent_;
  std::span<const Run> runs_;
  const Span* resident_ = nullptr;
  std::vector<Change> decoded_;
  std::vector<Change> moved_;
  std::vector<uint64_t> sources_;
};

/// Returns nothing for a draft, since the changes of one that is half written would be kept for
/// good.
std::optional<HeldVersion> find_sealed(const ShareTable& shares, ContentId content) {
  std::optional<HeldVersion> version = shares.find(content);
  const auto is_sealed = [](const auto& held) { return held.second.sealed; };
  return version && std::ranges::all_of(version->copies, is_sealed) ? version : std::nullopt;
}

/// Returns the bytes that the queries cover. Throws FormatError for runs that leave the version,
/// and for more bytes than a client asks about at once, which bounds the size of the reply.
uint64_t checked_size(std::span<const WantedChanges> queries, const VersionRecord& record) {
  const uint64_t limit = 4 * (ReadChangesRequest::kUsualBytes + record.extent_size);
  uint64_t bytes = 0;
  for (const WantedChanges& wanted : queries) {
    Plan plan;
    for (const Run& run : wanted.runs) {
      if (run.size == 0 || run.count == 0) throw FormatError("a query has an empty run");
      if (run.count > (limit - bytes) / run.size) {
        throw FormatError("a request asks for the changes in more than ", format_bytes(limit));
      }
      bytes += run.size * run.count;
      plan.add(run);
    }
    if (!plan.fits(record.info.nbytes, INT64_MAX))
      throw FormatError("a query's runs leave the version");
  }
  return bytes;
}

}  // namespace

void add_changes(ShareTable& shares, AddChangesRequest request) {
  const std::optional<HeldVersion> draft = shares.find(request.content);
  if (!draft || draft->copies.size() != 1) throw_draft_freed();
  if (draft->copies.begin()->second.sealed || !draft->takes_changes || !draft->changes) {
    throw AccessError("only a draft that was begun from its previous version takes changes");
  }
  const ResidentExtents resident(shares, request.content);
  const uint64_t extent_size = draft->record->extent_size;
  const auto extent_of = [&](Region region) -> const Span& {
    const auto* found = resident.find(region.start / extent_size);
    const uint64_t start = region.start % extent_size;
    if (found == nullptr || start > found->size || region.size > found->size - start) {
      throw FormatError("some changes lie outside the node's share");
    }
    return *found;
  };
  uint64_t bytes = 0;
  for (const Region& region : request.rewritten) extent_of(region);
  for (const ChangeBlock& block : request.blocks) bytes += block.region.size;
  for_each_in_parallel<ChangeAdder>(request.blocks.size(), bytes,
                                    [&](ChangeAdder& adder, size_t index) {
                                      const ChangeBlock& block = request.blocks[index];
                                      adder.add(block, Memory({extent_of(block.region)}),
                                                align_down(block.region.start, extent_size));
                                    });
  draft->changes->steps[0]->add(std::move(request.blocks), request.rewritten);
}

void prepare_changes(ShareTable& shares, const ReadChangesRequest& request) {
  if (!find_sealed(shares, request.content)) return;
  const std::shared_ptr<const ChangeLog> log = change_log_of(shares, request.content);
  if (!log) return;
  log->steps[0]->is_wanted = true;
  VersionDeltas needed;
  for (const WantedChanges& wanted : request.queries) {
    needed = std::ranges::max(needed, steps_since(*log, wanted.since), {}, &VersionDeltas::size);
  }
  for (const std::shared_ptr<VersionDelta>& step : needed) step->complete(shares);
}

ReadChangesRequest::Reply find_wanted_changes(ShareTable& shares,
                                              const ReadChangesRequest& request) {
  ReadChangesRequest::Reply answers(request.queries.size());
  const std::optional<HeldVersion> version = find_sealed(shares, request.content);
  if (!version || !version->changes) return answers;
  const uint64_t bytes = checked_size(request.queries, *version->record);
  const ResidentExtents resident(shares, request.content);
  for_each_in_parallel<ChangePicker>(
      answers.size(), bytes, [&](ChangePicker& picker, size_t index) {
        const WantedChanges& wanted = request.queries[index];
        answers[index] = picker.answer(wanted, steps_since(*version->changes, wanted.since),
                                       *version->record, resident);
      });
  return answers;
}

}  // namespace towline::pooling
