#include <utility>

#include <towline/common/log.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/initiator/connection.hpp>

namespace towline {

void DevicePathSelector::choose(Batch& batch, const Lease& lease, bool nic_is_up) {
  Runtime& runtime = connection_.runtime();
  Route& route = connection_.route();
  const std::string& policy = runtime.options().gpu_path;
  DevicePath& path = batch.device_path.emplace();

  std::string unmapped;
  Device* reader =
      batch.reads() && runtime.options().allows_ipc() ? batch.local.sole_device() : nullptr;
  if (reader != nullptr && lease.reachability && lease.reachability->buffers) {
    const Status mapped = attempt([&] { lease.reachability->buffers->map(*reader); });
    if (mapped.ok()) {
      path.mapped_on = reader;
      record_choice("GPU transfers", "CUDA IPC", false);
      return;
    }
    unmapped = text("; no CUDA IPC: ", mapped.message());
  }

  const std::string barred = policy == "staged" ? "gpu_path is staged"
                             : nic_is_up        ? ""
                                                : "the NICs are down";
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
                path.is_staged() && policy != "staged" && route.chosen_backend() == "verbs");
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
