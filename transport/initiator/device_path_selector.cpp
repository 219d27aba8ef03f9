#include <utility>

#include <towline/common/log.hpp>
#include <towline/storage/layout/pinned_mapping.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/initiator/connection.hpp>

namespace towline {
namespace {

/// Returns true if a write sends every byte of its source's buffers, apart from padding. Only then
/// does a mapping show the target nothing more than the write does.
bool is_wholly_written(const Batch& batch) {
  std::vector<Region> sent;
  for (const Run& run : batch.plan.runs()) {
    if (run.count > 1 && run.source_stride > run.size) return false;
    sent.push_back({run.source, (run.count - 1) * run.source_stride + run.size});
  }
  std::vector<Span> spans;
  Memory::Locator locator(batch.local);
  for (const Region& region : merge_regions(std::move(sent))) {
    locator.each_part(region, [&](std::span<std::byte> part) {
      spans.push_back({part.data(), part.size(), batch.local.spans()[locator.index()].owner});
    });
  }
  const auto whole = GrantedMemory{Memory(std::move(spans))}.whole_allocations();
  return std::ranges::all_of(batch.local.spans(),
                             [&](const Span& span) { return whole.contains(span.owner.get()); });
}

}  // namespace

bool DevicePathSelector::choose_mapping(const Batch& batch, const Lease& lease, DevicePath& path) {
  const AgentOptions& options = connection_.runtime().options();
  if (!options.allows_ipc() || !batch.local.on_device()) return false;
  Device* local = batch.local.sole_device();
  if (!batch.reads()) {
    if (!lease.reachability || !lease.reachability->fetches_writes) return false;
    const auto is_on_host = [](const Span& span) { return span.owner->device() == nullptr; };
    if (std::ranges::any_of(batch.local.spans(), is_on_host)) {
      throw ResourceError("some of the source is in host memory");
    }
    if (options.gpu_path != "any_ipc" && !is_wholly_written(batch)) {
      throw ResourceError("it would show the rest of the source's buffer (write an arena, or set ",
                          "this side's gpu_path to any_ipc)");
    }
    const auto buffers = std::make_shared<std::string>(SharedBuffers::describe(batch.local));
    if (buffers->empty()) throw ResourceError("the source's memory cannot be shared");
    shown_.add(batch.local);
    path.fetched_from = buffers;
    record_choice("GPU transfers", "CUDA IPC, with the peer copying", false);
  } else if (local != nullptr && lease.reachability && lease.reachability->buffers) {
    lease.reachability->buffers->map(*local);
    path.mapped_on = local;
    record_choice("GPU transfers", "CUDA IPC", false);
  } else if (local != nullptr && lease.pinned && !batch.once) {
    lease.pinned->pin(batch.plan, *local);
    path.mapped_on = local;
    record_choice("GPU transfers", "the peer's shared memory, pinned where it lies", false);
  }
  return path.is_mapped();
}

void DevicePathSelector::choose(Batch& batch, const Lease& lease, const std::string& detour) {
  Runtime& runtime = connection_.runtime();
  Route& route = connection_.route();
  const std::string& policy = runtime.options().gpu_path;
  DevicePath& path = batch.device_path.emplace();
  bool is_mapped = false;
  const Status mapping =
      attempt([&] { is_mapped = detour.empty() && choose_mapping(batch, lease, path); });
  if (is_mapped) return;
  path = {};
  const std::string unmapped =
      mapping.ok() ? ""
                   : text(lease.pinned ? "; not pinned where it lies: " : "; no CUDA IPC: ",
                          mapping.message());
  const std::string barred = policy == "staged" ? "gpu_path is staged" : detour;
  std::string here = "host memory";
  if (batch.local.on_device()) {
    const Status direct = attempt([&] {
      if (!barred.empty()) throw ResourceError(barred);
      here = text("GPUDirect (", runtime.reach(route.chosen_backend(), batch.local), ")");
      route.link().prepare(batch);
    });
    path.staged_here = !direct.ok();
    if (!direct.ok()) here = text("a pinned ring (", direct.message(), ")");
  } else {
    route.link().prepare(batch);
  }
  std::string there = "host memory";
  if (lease.reachability) {
    const std::string& obstacle = barred.empty() ? lease.reachability->obstacle : barred;
    path.staged_there = !obstacle.empty();
    there = obstacle.empty() ? "GPUDirect" : text("a pinned ring (", obstacle, ")");
  }
  path.needs_nic =
      (batch.local.on_device() && !path.staged_here) || (lease.reachability && !path.staged_there);

  const std::string choice = text(here, " here, ", there, " there", unmapped);
  const bool uses_gpu =
      batch.local.on_device() || (lease.reachability && lease.reachability->on_gpu);
  if (uses_gpu && path.is_staged() && policy == "direct") {
    throw ResourceError("gpu_path is direct, but it would take ", choice);
  }
  if (path.staged_here) {
    connection_.staging().local_ring(batch.direction, *batch.local.devices().front());
  }
  record_choice(uses_gpu ? "GPU transfers" : "staged transfers", choice,
                path.is_staged() && policy != "staged" &&
                    (route.chosen_backend() == "verbs" || route.chosen_backend() == "libfabric"));
}

void DevicePathSelector::record_choice(std::string_view transfers, const std::string& choice,
                                       bool is_slow_path) {
  std::unique_lock lock(mutex_);
  last_choice_ = text("; ", transfers, " take ", choice);
  if (!is_slow_path || std::exchange(has_warned_, true)) return;
  lock.unlock();
  warn(text(transfers, " with ", connection_.address(), " take ", choice));
}

std::string DevicePathSelector::describe() const {
  const std::scoped_lock lock(mutex_);
  return last_choice_;
}

}  // namespace towline
