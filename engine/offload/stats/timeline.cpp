#include <nlohmann/json.hpp>
#include <unistd.h>

#include <array>

#include <towline/common/text.hpp>
#include <towline/engine/offload/stats/timeline.hpp>

namespace towline {
namespace {

void count(const Timeline::TimedActivity& entry, BlockStats& stats) {
  using enum Timeline::Activity;
  const Duration length = entry.end - entry.begin;
  switch (entry.activity) {
    case kTransfer:
      ++stats.fetches;
      stats.bytes_fetched += entry.bytes;
      stats.transfer_time += length;
      break;
    case kForward:
    case kBackward:
      ++stats.runs;
      stats.compute_time += length;
      break;
    case kWriteBack:
      stats.bytes_written_back += entry.bytes;
      [[fallthrough]];
    case kStall:
      stats.stall_time += length;
      break;
    case kDeferred:
      stats.deferred_time += length;
      break;
  }
}

double to_microseconds(Duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

}  // namespace

void Timeline::add(const TimedActivity& entry) {
  count(entry, blocks_[entry.block]);
  count(entry, total_);
  if (kept_.size() < kKept) {
    kept_.push_back(entry);
  } else {
    kept_[oldest_] = entry;
    oldest_ = (oldest_ + 1) % kKept;
  }
}

std::string Timeline::to_trace(std::span<const std::string> block_names) const {
  using Json = nlohmann::json;
  constexpr std::array kActivities{"transfer", "forward",  "backward",
                                   "stall",    "deferred", "write back"};
  constexpr int kComputeTrack = 1;
  constexpr int kTransferTrack = 2;
  const pid_t process = ::getpid();

  Json events = Json::array();
  const auto label = [&](const char* what, int track, const char* name) {
    events.push_back({{"ph", "M"},
                      {"name", what},
                      {"pid", process},
                      {"tid", track},
                      {"args", {{"name", name}}}});
  };
  label("process_name", kComputeTrack, "towline");
  label("thread_name", kComputeTrack, "compute");
  label("thread_name", kTransferTrack, "transfers");
  for (size_t index = 0; index < kept_.size(); ++index) {
    const auto& [activity, block, begin, end, bytes] = kept_[(oldest_ + index) % kept_.size()];
    const char* kind = kActivities.at(static_cast<size_t>(activity));
    events.push_back({{"ph", "X"},
                      {"name", text(kind, ' ', block_names[block])},
                      {"cat", kind},
                      {"pid", process},
                      {"tid", activity == Activity::kTransfer ? kTransferTrack : kComputeTrack},
                      {"ts", to_microseconds(begin.time_since_epoch())},
                      {"dur", to_microseconds(end - begin)},
                      {"args", {{"block", block_names[block]}, {"bytes", bytes}}}});
  }
  return Json{{"traceEvents", std::move(events)}}.dump(-1, ' ', false,
                                                       Json::error_handler_t::replace);
}

}  // namespace towline
