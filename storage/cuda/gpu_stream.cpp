#include <towline/common/units.hpp>
#include <towline/storage/cuda/gpu_stream.hpp>

namespace towline::cuda {
namespace {

// A copy engine takes no cores from compute, but needs a driver call for each piece. It is used for
// pieces of at least `kLeastForEngine` bytes, whose copy outlasts the call. It is also used for up
// to `kFewRuns` single pieces, since so few calls cost less than a kernel launch and its table.
constexpr uint64_t kLeastForEngine = kMiB;
constexpr size_t kFewRuns = 4;

class GpuMark final : public Mark {
 public:
  GpuMark(const PrimaryContext& context, CUstream stream) : context_(context), stream_(stream) {
    context.call("make an event", &Driver::event_create, &event_,
                 unsigned{CU_EVENT_DISABLE_TIMING});
    owned_ = context.release_guard(&Driver::event_destroy, event_);
    context.call("record an event", &Driver::event_record, event_, stream);
  }

  CUevent event() const { return event_; }

  bool reached() const override {
    const PrimaryContext::Scope scope(context_);
    const CUresult result = Driver::get().event_query(event_);
    if (result == CUDA_ERROR_NOT_READY) return false;
    context_.check(result, "finish the work");
    return true;
  }

  void wait() const override {
    context_.call("finish the work", &Driver::event_synchronize, event_);
  }

  // Each context has a default stream of its own, but all of their handles are null, so the context
  // stands for it.
  const void* order() const override {
    return stream_ != nullptr ? static_cast<const void*>(stream_) : &context_;
  }

 private:
  const PrimaryContext& context_;
  CUstream stream_;
  CUevent event_ = nullptr;
  std::shared_ptr<void> owned_;
};

}  // namespace

std::optional<uint64_t> GpuStream::capture() const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  gpu_.context().call("use the stream", &Driver::stream_capture_info, handle_, &status, &id,
                      nullptr, nullptr, nullptr);
  return status == CU_STREAM_CAPTURE_STATUS_NONE ? std::nullopt : std::optional<uint64_t>(id);
}

void GpuStream::refuse_capture() const {
  // A stream of Towline's own joins a capture only to copy, and is not asked for marks then.
  if (owned_.use_count() == 0 && capture()) {
    throw InvalidArgumentError("the stream is capturing a CUDA graph, and a transfer cannot be ",
                               "part of one");
  }
}

void GpuStream::copy(std::span<const Run> runs) {
  std::vector<Run> scattered;
  for (const Run& run : runs) {
    if (run.size < kLeastForEngine && (run.count > 1 || runs.size() > kFewRuns)) {
      scattered.push_back(run);
      continue;
    }
    for (uint64_t index = 0; index < run.count; ++index) {
      gpu_.context().call("copy", &Driver::memcpy_async,
                          run.destination + index * run.destination_stride,
                          run.source + index * run.source_stride, run.size, handle_);
    }
  }
  gpu_.launcher().copy(scattered, *this);
}

std::shared_ptr<const Mark> GpuStream::mark() {
  refuse_capture();
  return std::make_shared<GpuMark>(gpu_.context(), handle_);
}

void GpuStream::wait(const Mark& mark) {
  refuse_capture();
  if (const auto* ours = dynamic_cast<const GpuMark*>(&mark)) {
    gpu_.context().call("wait for an event", &Driver::stream_wait_event, handle_, ours->event(),
                        0U);
  } else {
    mark.wait();
  }
}

void GpuStream::follow(Stream& other) {
  const auto& leader = dynamic_cast<const GpuStream&>(other);
  const GpuMark reached(leader.gpu_.context(), leader.handle_);
  gpu_.context().call("wait for an event", &Driver::stream_wait_event, handle_, reached.event(),
                      0U);
}

// NOLINTNEXTLINE(bugprone-exception-escape): where there is a stream, the driver has been loaded.
void GpuStream::drain() noexcept {
  const PrimaryContext::Scope scope(gpu_.context());
  Driver::get().stream_synchronize(handle_);
}

}  // namespace towline::cuda
