#include <algorithm>

#include <towline/common/parallel.hpp>
#include <towline/engine/pool/client/draft.hpp>
#include <towline/engine/pool/client/published_copy.hpp>
#include <towline/engine/pool/protocol/change_costs.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/copy_queue.hpp>

namespace towline::pooling {
namespace {

Region destination_range(const Plan& plan) {
  uint64_t start = UINT64_MAX;
  uint64_t end = 0;
  for (const Run& run : plan.runs()) {
    start = std::min(start, run.destination);
    end = std::max(end, run.destination + (run.count - 1) * run.destination_stride + run.size);
  }
  return {start, end - start};
}

/// Sends changes to the nodes of a draft, in requests that are small enough to overlap the nodes'
/// work with the sending.
class ChangeSender {
 public:
  ChangeSender(PeerCache& peers, const ExtentMap& draft)
      : peers_(peers), draft_(draft), unsent_(draft.record().shares.size()) {
    for (const VersionRecord::Share& share : draft.record().shares) peers.dial(share.address);
  }

  void add(uint64_t extent, std::span<const ChangeBlock> blocks, std::optional<Region> rewritten) {
    constexpr uint64_t kRequestBytes = 512 * kKiB;
    for (const ExtentMap::Replica replica : draft_.replicas_of(extent)) {
      auto& [request, bytes] = unsent_[replica.share];
      if (rewritten) request.rewritten.push_back(*rewritten);
      for (const ChangeBlock& block : blocks)
        bytes += request.blocks.emplace_back(block).wire_size();
      if (bytes >= kRequestBytes) send(replica.share);
    }
  }

  /// Sends the rest, and waits until the nodes have added it all.
  void finish() {
    for (uint32_t share = 0; share < unsent_.size(); ++share) send(share);
    for (const Event& answer : sent_) answer.wait();
  }

 private:
  void send(uint32_t share) {
    constexpr size_t kMostUnanswered = 32;
    AddChangesRequest request = std::exchange(unsent_[share], {}).first;
    if (request.blocks.empty() && request.rewritten.empty()) return;
    request.content = draft_.record().content;
    const Peer node = peers_.connect(draft_.record().shares[share].address);
    sent_.push_back(kNodeApi.ask(node, request).answered());
    for (; sent_.size() > kMostUnanswered; sent_.pop_front()) sent_.front().wait();
  }

  PeerCache& peers_;
  const ExtentMap& draft_;
  /// The request that is being filled for each share, and its size.
  std::vector<std::pair<AddChangesRequest, uint64_t>> unsent_;
  std::deque<Event> sent_;
};

}  // namespace

void PublishedCopy::begin(uint64_t rate) {
  rate_ = rate;
  for (auto& [name, tensor] : std::exchange(tensors_, {})) earlier_[name] = std::move(tensor);
}

PublishedCopy::CopiedTensor& PublishedCopy::take_tensor(const Layout::Entry& entry,
                                                        Device* device) {
  const uint64_t size = entry.view.numel() * entry.view.dtype.size();
  const uint8_t width = change_width(entry.view.dtype.size());
  auto last = earlier_.extract(entry.name);
  if (last && last.mapped().memory->size() == size && last.mapped().memory->device() == device &&
      last.mapped().width == width) {
    return tensors_.emplace_back(entry.name, std::move(last.mapped())).second;
  }
  last = {};
  return tensors_
      .emplace_back(entry.name, CopiedTensor{Allocation::create(size, Location::on(device)), width})
      .second;
}

std::vector<uint64_t> PublishedCopy::store(std::span<const Layout::Entry* const> entries,
                                           const Memory& from) {
  await(mark_current_streams(from));
  std::vector<uint64_t> offsets;
  std::vector<PieceComparison> comparisons;
  Memory::Locator locator(from);
  for (const Layout::Entry* entry : entries) {
    heed_interrupts();
    const View& view = entry->view;
    offsets.push_back(view.numel() == 0 ? 0 : tensors_.size() * kBufferSpacing);
    if (view.numel() == 0) continue;
    const std::span bytes = locator.at(view.offset);
    Span now{bytes.data(), bytes.size(), from.spans()[locator.index()].owner};
    CopiedTensor& tensor = take_tensor(*entry, now.owner->device());
    const uint64_t size = tensor.memory->size();
    const bool is_in_order = view.is_contiguous() && bytes.size() >= size;
    if (tensor.pieces.empty() || !is_in_order) {
      const auto ordered = tensor.pieces.empty()
                               ? tensor.memory
                               : Allocation::create(size, Location::on(now.owner->device()));
      Plan plan;
      plan.add(view, View::contiguous(view.dtype, view.shape));
      copy_now(plan, from, Memory(ordered));
      now = {ordered->data(), size, ordered};
    }
    for (CopiedPiece& piece : tensor.pieces) comparisons.push_back({&tensor, &piece, now});
    // A copy that was made for the comparison is freed before the next is made.
    if (!is_in_order) compare(std::exchange(comparisons, {}));
  }
  compare(comparisons);
  return offsets;
}

void PublishedCopy::compare(std::span<const PieceComparison> comparisons) {
  uint64_t bytes = 0;
  for (const PieceComparison& each : comparisons) bytes += each.piece->bytes.size;
  const int threads = threads_to_scan(comparisons.size(), bytes);
  while (std::ssize(finders_) < threads) finders_.emplace_back();
  std::atomic<size_t> next_finder = 0;
  std::atomic<size_t> next = 0;
  if (comparisons.empty()) return;
  run_in_parallel(threads, [&](const std::atomic<bool>& failed) {
    ChangeFinder& finder = finders_[next_finder++];
    for (size_t index = next++; index < comparisons.size() && !failed; index = next++) {
      compare(comparisons[index], finder);
    }
  });
}

void PublishedCopy::compare(const PieceComparison& comparison, ChangeFinder& finder) const {
  const auto& [tensor, piece, now] = comparison;
  const auto [start, size] = piece->bytes;
  const auto found = finder.update({now.data + start, size, now.owner},
                                   {tensor->memory->data() + start, size, tensor->memory},
                                   tensor->width, most_changes(size, tensor->width, rate_));
  if (!found) return;
  std::vector<ChangeBlock> blocks;
  const std::vector<Run>& runs = piece->plan.runs();
  if (runs.size() == 1 && runs[0].count == 1) {
    encode_changes(*found, tensor->width, ChangeValues::kDifferences, blocks);
    for (ChangeBlock& block : blocks) block.region.start += runs[0].destination;
  } else {
    for (Change& change : *found) change.offset += start;
    std::vector<Change> moved;
    moved.reserve(found->size());
    if (!move_changes(*found, tensor->width, runs, moved)) return;
    encode_changes(moved, tensor->width, ChangeValues::kDifferences, blocks);
  }
  piece->changes = std::move(blocks);
}

void PublishedCopy::place(CopiedTensor& tensor, Plan plan, uint64_t extent_size) {
  tensor.pieces.clear();
  tensor.plan = std::move(plan);
  uint64_t end = 0;
  bool is_tiled = true;
  for (auto& [extent, part] : tensor.plan.split(Plan::Side::kDestination, extent_size)) {
    const Region bytes{end, part.nbytes()};
    is_tiled &= bytes.size % tensor.width == 0 &&
                std::ranges::all_of(
                    part.runs(), [&](const Run& run) { return bytes.contains(source_range(run)); });
    end = bytes.end();
    tensor.pieces.push_back({extent, std::move(part), bytes});
  }
  // Each byte must be in one piece. It is not if another rank writes the tensor, or has it untied.
  if (!is_tiled || end != tensor.memory->size()) tensor.pieces.clear();
}

uint64_t PublishedCopy::send(PeerCache& peers, const ExtentMap& draft, const Plan& plan,
                             bool takes_changes, const PublishOptions& options) {
  const VersionRecord& record = draft.record();
  const bool follows_copy = takes_changes && record.previous == content_;
  content_ = {};
  earlier_.clear();
  std::map<uint64_t, Plan> plans = split_by_buffer(plan);
  ChangeSender changes(peers, draft);
  std::vector<Span> spans;
  Plan dense;
  uint64_t start = 0;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    CopiedTensor& tensor = tensors_[index].second;
    const auto rewrite = [&](uint64_t extent, const Plan& part) {
      for (Run run : part.runs()) {
        run.source += start;
        dense.add(run);
      }
      if (takes_changes) changes.add(extent, {}, destination_range(part));
    };
    const uint64_t dense_before = dense.nbytes();
    if (follows_copy && !tensor.pieces.empty() && tensor.plan.runs() == plans[index].runs()) {
      for (CopiedPiece& piece : tensor.pieces) {
        piece.changes ? changes.add(piece.extent, *piece.changes, {})
                      : rewrite(piece.extent, piece.plan);
        piece.changes.reset();
      }
    } else {
      place(tensor, std::move(plans[index]), record.extent_size);
      for (const auto& [extent, part] :
           tensor.plan.split(Plan::Side::kDestination, record.extent_size)) {
        rewrite(extent, part);
      }
    }
    if (dense.nbytes() == dense_before) continue;
    spans.push_back({tensor.memory->data(), tensor.memory->size(), tensor.memory});
    start += tensor.memory->size();
  }
  changes.finish();
  const auto began = Clock::now();
  write_draft(peers, draft, dense, Memory(std::move(spans)), options);
  return measured_rate(dense.nbytes() * record.info.replicas, Clock::now() - began);
}

void PublishedCopy::finish(const VersionRecord& record) { content_ = record.content; }

}  // namespace towline::pooling
