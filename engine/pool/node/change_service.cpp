#include <algorithm>
#include <cstring>

#include <towline/common/parallel.hpp>
#include <towline/engine/pool/node/change_service.hpp>
#include <towline/storage/layout/changes/change_adder.hpp>

namespace towline::pooling {
namespace {

using ChangeSteps = std::span<const std::shared_ptr<ChangeStep>>;

/// Returns the steps from `since` to the log's version, or none if the log does not go back to it.
ChangeSteps steps_since(const ChangeLog& log, ContentId since) {
  const auto oldest = std::ranges::find(log.steps, since, &ChangeStep::from);
  return oldest == log.steps.end() ? ChangeSteps() : ChangeSteps(log.steps.begin(), oldest + 1);
}

/// Answers queries, on one thread. It keeps its buffers from one to the next.
class ChangePicker {
 public:
  std::optional<std::vector<ChangeBlock>> answer(const WantedChanges& wanted, ChangeSteps steps,
                                                 const VersionRecord& record,
                                                 const ResidentExtents& resident) {
    if (steps.empty()) return std::nullopt;
    wanted_ = &wanted;
    picked_.clear();
    cost_ = 0;
    for (std::span rest = wanted.runs; !rest.empty(); rest = rest.subspan(runs_.size())) {
      const uint64_t extent = rest[0].source / record.extent_size;
      extent_ = extent_region(record, extent);
      runs_ = {rest.begin(), std::ranges::find_if_not(rest, [&](const Run& run) {
                 return extent_.contains(source_range(run));
               })};
      if (runs_.empty()) throw FormatError("a run of a query leaves its extent");
      resident_ = resident.find(extent);
      for (const std::shared_ptr<ChangeStep>& step : steps) {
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
    return cost_ <= wanted_->most;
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
  /// These three are for the extent in hand.
  Region extent_;
  std::span<const Run> runs_;
  const Span* resident_ = nullptr;
  std::vector<Change> decoded_;
  std::vector<Change> moved_;
  std::vector<uint64_t> sources_;
};

}  // namespace

void add_changes(ShareTable& shares, AddChangesRequest request) {
  const std::optional<HeldVersion> draft = shares.find(request.content);
  if (!draft || draft->copies.size() != 1) throw_draft_freed();
  if (draft->copies.begin()->second.sealed || !draft->takes_changes) {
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
  const std::shared_ptr<const ChangeLog> log = change_log_of(shares, request.content);
  if (!log) return;
  log->steps[0]->is_wanted = true;
  ChangeSteps needed;
  for (const WantedChanges& wanted : request.queries) {
    needed = std::ranges::max(needed, steps_since(*log, wanted.since), {}, &ChangeSteps::size);
  }
  for (const std::shared_ptr<ChangeStep>& step : needed) step->complete(shares);
}

ReadChangesRequest::Reply find_wanted_changes(ShareTable& shares,
                                              const ReadChangesRequest& request) {
  ReadChangesRequest::Reply answers(request.queries.size());
  const std::optional<HeldVersion> version = shares.find(request.content);
  if (!version || !version->changes) return answers;
  uint64_t bytes = 0;
  for (const WantedChanges& wanted : request.queries) {
    Plan plan;
    for (const Run& run : wanted.runs) plan.add(run);
    const auto is_empty = [](const Run& run) { return run.size == 0 || run.count == 0; };
    if (!plan.fits(version->record->info.nbytes, INT64_MAX) ||
        std::ranges::any_of(wanted.runs, is_empty)) {
      throw FormatError("a query's runs leave the version");
    }
    bytes += plan.nbytes();
  }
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
