#include "simulated/host_device.hpp"

#include <sys/mman.h>

#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <thread>

#include <towline/common/error.hpp>
#include <towline/storage/memory/change_elements.hpp>
#include <towline/storage/memory/reduce_elements.hpp>

#include "simulated/address_space.hpp"
#include "simulated/fabric/dma_buf.hpp"
#include "simulated/graph.hpp"

namespace towline::test {
namespace {

thread_local std::shared_ptr<HostStream> chosen_stream;

void dawdle(const HostDevice& device) {
  thread_local std::minstd_rand random(std::random_device{}());
  const Duration longest = device.delay;
  if (longest > Duration{}) std::this_thread::sleep_for(Duration(random() % longest.count()));
}

std::shared_ptr<std::byte> resolve_side(const Run& run, uint64_t start, uint64_t stride) {
  return HostDevice::resolve({start, (run.count - 1) * stride + run.size});
}

}  // namespace

struct HostStream::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> work;
  uint64_t given = 0;
  uint64_t done = 0;
  bool abandoned = false;

  void run(HostDevice& device) {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return abandoned || !work.empty(); });
      if (work.empty()) return;
      std::function<void()> next = std::move(work.front());
      work.pop_front();
      lock.unlock();
      if (attempt([&] { device.check(); }).ok()) {
        if (const Status ran = attempt(next); !ran.ok()) device.fail(ran.message());
      }
      next = nullptr;
      lock.lock();
      ++done;
      changed.notify_all();
    }
  }
};

class HostStream::HostMark final : public Mark {
 public:
  HostMark(const HostDevice& device, std::shared_ptr<Queue> queue)
      : device_(&device), queue_(std::move(queue)) {
    const std::scoped_lock lock(queue_->mutex);
    position_ = queue_->given;
  }

  bool reached() const override {
    const std::scoped_lock lock(queue_->mutex);
    if (queue_->done < position_) return false;
    device_->check();
    return true;
  }

  void wait() const override {
    std::unique_lock lock(queue_->mutex);
    queue_->changed.wait(lock, [&] { return queue_->done >= position_; });
    device_->check();
  }

  const void* order() const override { return queue_.get(); }

 private:
  const HostDevice* device_;
  std::shared_ptr<Queue> queue_;
  uint64_t position_ = 0;
};

struct HostStream::CapturedMark final : Mark {
  CapturedMark(std::shared_ptr<Graph> in, Graph::Frontier at)
      : graph(std::move(in)), frontier(std::move(at)) {}

  bool reached() const override { throw ResourceError("a captured event cannot be asked"); }
  void wait() const override { throw ResourceError("a captured event cannot be waited for"); }
  const void* order() const override { return graph.get(); }

  std::shared_ptr<Graph> graph;
  Graph::Frontier frontier;
};

HostStream::HostStream(HostDevice& device) : device_(device), queue_(std::make_shared<Queue>()) {
  std::thread([&device, queue = queue_] { queue->run(device); }).detach();
}

HostStream::~HostStream() {
  const std::scoped_lock lock(queue_->mutex);
  queue_->abandoned = true;
  queue_->changed.notify_all();
}

Device& HostStream::device() const { return device_; }

void HostStream::launch(std::function<void()> kernel) {
  if (graph) return graph->add(*this, std::move(kernel));
  const std::scoped_lock lock(queue_->mutex);
  queue_->work.emplace_back([&device = device_, kernel = std::move(kernel)] {
    dawdle(device);
    kernel();
  });
  ++queue_->given;
  queue_->changed.notify_all();
}

void HostStream::copy(std::span<const Run> runs) {
  ++device_.copies;
  launch([&device = device_, runs = std::vector(runs.begin(), runs.end())] {
    for (const bool poisons : {true, false}) {
      for (const Run& run : runs) {
        const auto from = resolve_side(run, run.source, run.source_stride);
        const auto to = resolve_side(run, run.destination, run.destination_stride);
        for (uint64_t index = 0; index < run.count; ++index) {
          std::byte* piece = to.get() + index * run.destination_stride;
          poisons ? std::memset(piece, 0xdb, run.size)
                  : std::memcpy(piece, from.get() + index * run.source_stride, run.size);
        }
      }
      if (poisons) dawdle(device);
    }
  });
}

void HostStream::reduce(const ReducedTerms& terms) {
  ++device_.reductions;
  launch([terms] {
    const auto bytes = HostDevice::resolve({terms.first, (terms.terms - 1) * terms.stride + 1});
    ReducedTerms found = terms;
    found.first = reinterpret_cast<uintptr_t>(bytes.get());
    // Each of three threads takes its share, as a kernel's threads do.
    for (uint64_t thread = 0; thread < 3; ++thread) reducing::reduce_elements(found, thread, 3);
  });
}

void HostStream::compare(const ComparedArrays& arrays) {
  launch([arrays] {
    std::vector<std::shared_ptr<std::byte>> held;
    const auto resolve = [&](uint64_t address, uint64_t size) {
      return reinterpret_cast<uintptr_t>(
          held.emplace_back(HostDevice::resolve({address, size})).get());
    };
    const uint64_t tiles =
        align_up(arrays.size, ComparedArrays::kTileBytes) / ComparedArrays::kTileBytes;
    ComparedArrays found = arrays;
    found.now = resolve(arrays.now, arrays.size);
    found.before = resolve(arrays.before, arrays.size);
    found.tiles = resolve(arrays.tiles, (tiles + 1) * sizeof(uint32_t));
    if (arrays.found != 0) {
      const uint32_t count = reinterpret_cast<const uint32_t*>(held.back().get())[tiles];
      found.found = resolve(arrays.found, count * sizeof(Change));
    }
    for (uint64_t thread = 0; thread < 3; ++thread) changing::compare_tiles(found, thread, 3);
  });
}

void HostStream::add(const AddedChanges& changes) {
  launch([changes] {
    const auto list = HostDevice::resolve({changes.list, changes.count * sizeof(Change)});
    const auto* first = reinterpret_cast<const Change*>(list.get());
    std::vector<Change> found(first, first + changes.count);
    std::vector<std::shared_ptr<std::byte>> held;
    for (Change& change : found) {
      held.push_back(HostDevice::resolve({change.offset, changes.width}));
      change.offset = reinterpret_cast<uintptr_t>(held.back().get());
    }
    const AddedChanges resolved{reinterpret_cast<uintptr_t>(found.data()), changes.count,
                                changes.width};
    for (uint64_t thread = 0; thread < 3; ++thread) changing::add_listed(resolved, thread, 3);
  });
}

std::optional<uint64_t> HostStream::capture() const {
  return graph ? std::optional(graph->id()) : std::nullopt;
}

std::shared_ptr<const Mark> HostStream::mark() {
  if (graph) return std::make_shared<CapturedMark>(graph, graph->frontier(*this));
  return std::make_shared<HostMark>(device_, queue_);
}

void HostStream::wait(const Mark& mark) {
  if (const auto* captured = dynamic_cast<const CapturedMark*>(&mark)) {
    return captured->graph->join(*this, captured->frontier);
  }
  if (graph) throw ResourceError("a capture cannot wait for work outside it");
  launch([awaited = dynamic_cast<const HostMark&>(mark)] { awaited.wait(); });
}

void HostStream::drain() noexcept {
  std::unique_lock lock(queue_->mutex);
  queue_->changed.wait(lock, [&, given = queue_->given] { return queue_->done >= given; });
}

HostDevice& HostDevice::get(int ordinal) {
  static const auto kDevices = [] {
    // This opens the address space's descriptor before a test counts descriptors.
    address_space::find(0);
    std::array<HostDevice*, kCount> made{};
    for (int index = 0; index < kCount; ++index) made.at(index) = new HostDevice(index);
    return made;
  }();
  return *kDevices.at(ordinal);
}

HostDevice& HostDevice::at(int host, const std::string& bus_id) {
  static auto* const kDevices = new std::map<std::pair<int, std::string>, HostDevice*>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  HostDevice*& device = (*kDevices)[{host, bus_id}];
  if (device == nullptr)
    device = new HostDevice(kCount + static_cast<int>(kDevices->size()), bus_id);
  return *device;
}

std::shared_ptr<std::byte> HostDevice::resolve(Region region) {
  address_space::Found found = address_space::find(region.start);
  // One access may run through several mappings of memory from cuMemCreate.
  while (found.is_mapping && found.block.end() < region.end()) {
    const address_space::Found next = address_space::find(found.block.end());
    if (!next.is_mapping) break;
    found.block.size += next.block.size;
  }
  if (!found.block.contains(region)) throw ResourceError("an illegal memory access");
  return std::move(found.bytes);
}

void HostDevice::fail(std::string reason) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(reason);
}

void HostDevice::check() const {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) throw ResourceError(name(), " has failed: ", failure_);
}

void HostDevice::use(std::shared_ptr<HostStream> stream) { chosen_stream = std::move(stream); }

std::shared_ptr<Stream> HostDevice::current_stream() {
  return chosen_stream && &chosen_stream->device() == this ? chosen_stream : default_;
}

std::string HostDevice::name() const { return text("simulated:", ordinal_); }

std::shared_ptr<void> HostDevice::counting_its_end(std::shared_ptr<void> keeper) {
  return {nullptr, [this, keeper = std::move(keeper)](void* /*nothing*/) {
            ++synchronisations;
            while (busy) std::this_thread::sleep_for(std::chrono::milliseconds(1));
          }};
}

std::shared_ptr<Allocation> HostDevice::allocate(uint64_t size) {
  auto [region, keeper] = address_space::allocate(size, ordinal_ != kOpenToNics);
  return std::make_shared<Allocation>(*this, region, counting_its_end(std::move(keeper)));
}

std::shared_ptr<Allocation> HostDevice::allocate_scratch(uint64_t size) {
  const address_space::Block block = address_space::allocate(size, ordinal_ != kOpenToNics);
  const auto stream = std::static_pointer_cast<HostStream>(current_stream());
  std::memset(resolve(block.region).get(), 0xdb, size);
  stream->launch([block] { std::memset(resolve(block.region).get(), 0, block.region.size); });
  const auto free_in_order = [stream, block](void* /*nothing*/) { stream->launch([block] {}); };
  return std::make_shared<Allocation>(*this, block.region,
                                      std::shared_ptr<void>(nullptr, free_in_order));
}

std::shared_ptr<void> HostDevice::pin(Region region) {
  return counting_its_end(address_space::pin(region));
}

std::shared_ptr<void> HostDevice::pin_read_only(Region region) {
  if (!can_pin_read_only) throw ResourceError(name(), " cannot pin a read-only mapping");
  pinned_read_only += region.size;
  return counting_its_end(address_space::pin(region, true));
}

bool HostDevice::reaches(Region region) {
  const address_space::Found found = address_space::find(region.start);
  return found.id == 0 && found.block.contains(region);
}

std::string HostDevice::share(const Allocation& allocation) {
  return address_space::share(allocation.region().start);
}

Descriptor HostDevice::offer_to_nic(Region region) {
  if (bus_id_.empty()) return {};
  fabric::DmaBuf buffer{resolve({region.start, 1}).get(), region.size};
  bus_id_.copy(buffer.bus_id.data(), buffer.bus_id.size() - 1);
  Descriptor file(::memfd_create("dma-buf", MFD_CLOEXEC));
  if (::write(file.get(), &buffer, sizeof buffer) != sizeof buffer) {
    throw_errno(errno, "cannot export a dma-buf");
  }
  ++exports;
  return file;
}

std::shared_ptr<Allocation> HostDevice::open(std::string_view handle, uint64_t /*size*/) {
  auto [region, keeper] = address_space::open(handle);
  return std::make_shared<Allocation>(*this, region, counting_its_end(std::move(keeper)));
}

}  // namespace towline::test
