#include <algorithm>
#include <cstring>

#include <towline/storage/layout/copy_queue.hpp>

namespace towline {
namespace {

bool holds_one_and_reaches_other(const Memory& one, const Memory& other) {
  Device* device = one.sole_device();
  return device != nullptr && std::ranges::all_of(other.spans(), [&](const Span& span) {
           Device* home = span.owner->device();
           return home == nullptr ? device->reaches(span.region()) : home == device;
         });
}

/// Turns a plan's offsets into addresses, and sorts its runs by the device that is to copy them.
class RunSorter {
 public:
  RunSorter(const Memory& source, const Memory& destination)
      : source_(source), destination_(destination), reader_(source), writer_(destination) {}

  void add(const Run& run) {
    const uint64_t last = run.count - 1;
    if (last * run.source_stride + run.size <= reader_.at(run.source).size() &&
        last * run.destination_stride + run.size <= writer_.at(run.destination).size()) {
      add_within_spans(run);
      return;
    }
    for (uint64_t index = 0; index <= last; ++index) {
      for (uint64_t used = 0; used < run.size;) {
        Run part{run.source + index * run.source_stride + used,
                 run.destination + index * run.destination_stride + used};
        part.size = std::min(
            {run.size - used, reader_.at(part.source).size(), writer_.at(part.destination).size()});
        add_within_spans(part);
        used += part.size;
      }
    }
  }

  const std::map<Device*, std::vector<Run>>& runs() const { return runs_; }

 private:
  void add_within_spans(Run run) {
    const std::byte* from = reader_.at(run.source).data();
    std::byte* to = writer_.at(run.destination).data();
    if (from == to && (run.count == 1 || run.source_stride == run.destination_stride)) return;
    Device* device = destination_.spans()[writer_.index()].owner->device();
    if (device == nullptr) device = source_.spans()[reader_.index()].owner->device();
    if (device == nullptr) {
      for (uint64_t index = 0; index < run.count; ++index) {
        std::memcpy(to + index * run.destination_stride, from + index * run.source_stride,
                    run.size);
      }
      return;
    }
    run.source = reinterpret_cast<uintptr_t>(from);
    run.destination = reinterpret_cast<uintptr_t>(to);
    runs_[device].push_back(run);
  }

  const Memory& source_;
  const Memory& destination_;
  Memory::Locator reader_;
  Memory::Locator writer_;
  std::map<Device*, std::vector<Run>> runs_;
};

}  // namespace

bool CopyQueue::is_direct(const Memory& source, const Memory& destination) {
  return holds_one_and_reaches_other(destination, source) ||
         holds_one_and_reaches_other(source, destination);
}

Marks CopyQueue::copy(const Plan& plan, const Memory& source, const Memory& destination,
                      const Marks& after) {
  RunSorter sorter(source, destination);
  for (const Run& run : plan.runs()) sorter.add(run);
  if (sorter.runs().empty()) return after;
  Marks end;
  try {
    for (const auto& [device, runs] : sorter.runs()) {
      std::shared_ptr<Stream>& stream = streams_[device];
      if (!stream) stream = device->make_stream();
      for (const auto& mark : after) stream->wait(*mark);
      stream->copy(runs);
      end.push_back(stream->mark());
    }
  } catch (const std::exception&) {
    for (const auto& [device, stream] : streams_) {
      if (stream) stream->drain();
    }
    throw;
  }
  return end;
}

Marks mark_current_streams(const Memory& memory, Marks others) {
  for (Device* device : memory.devices()) others.push_back(device->current_stream()->mark());
  return others;
}

}  // namespace towline
