#include <algorithm>

#include <towline/transport/backends/catalog.hpp>
#include <towline/transport/control/token.hpp>
#include <towline/transport/runtime/runtime.hpp>

namespace towline {
namespace {

// A worker can be held up by a revoke or a large registration, so there are several.
constexpr int kWorkers = 4;

}  // namespace

Runtime::Runtime(AgentOptions options)
    : options_(complete_options(std::move(options))),
      control_("towline-control"),
      workers_("towline-worker", kWorkers) {
  std::string known = "auto";
  for (const CatalogRow& row : backend_catalog()) {
    if (options_.backend == "auto" ? row.automatic : options_.backend == row.name) {
      names_.emplace_back(row.name);
    }
    known += text(", ", row.name);
  }
  if (names_.empty()) {
    throw InvalidArgumentError("there is no backend ", quote(options_.backend), " (", known, ")");
  }
  options_.token = resolve_token(options_);
  if (options_.backend == "auto") return;
  if (const Status status = attempt([&] { backend(options_.backend); }); !status.ok()) {
    throw ResourceError("the backend ", options_.backend, " cannot work: ", status.message());
  }
}

Backend& Runtime::backend(std::string_view name) {
  if (std::ranges::find(names_, name) == names_.end()) {
    throw MismatchError("the peer's backend is ", options_.backend, ", not ", printable(name),
                        " (set the same `backend` on both sides)");
  }
  const auto started = [&]() -> Backend* {
    const std::scoped_lock lock(mutex_);
    if (stopping_) throw CancelledError("the agent is closed");
    const auto found = backends_.find(name);
    return found == backends_.end() ? nullptr : found->second.get();
  };
  if (Backend* found = started()) return *found;
  const std::scoped_lock starting(starting_);
  if (Backend* found = started()) return *found;
  const BackendFactory make = std::ranges::find(backend_catalog(), name, &CatalogRow::name)->make;
  std::unique_ptr<Backend> made = make(options_, counters_);
  const std::scoped_lock lock(mutex_);
  return *backends_.emplace(name, std::move(made)).first->second;
}

std::string Runtime::reach(std::string_view backend_name, const Memory& memory) {
  if (options_.gpu_path == "staged") throw NotFoundError("gpu_path is staged");
  Backend& prober = backend(backend_name);
  const std::scoped_lock lock(probing_);
  std::string means;
  for (Device* device : memory.devices()) {
    const auto [entry, added] = probed_.try_emplace({&prober, device});
    std::pair<Status, std::string>& found = entry->second;
    if (added) found.first = attempt([&] { found.second = prober.reach(*device); });
    found.first.within(text(backend_name, " cannot reach ", device->name())).check();
    means = found.second;
  }
  return means;
}

bool Runtime::accept_blocks(std::string_view backend) {
  const auto rows = backend_catalog();
  const auto row = std::ranges::find(rows, backend, &CatalogRow::name);
  return row != rows.end() && row->accept_blocks;
}

DeviceLoop& Runtime::devices() {
  const std::scoped_lock lock(mutex_);
  if (stopping_) throw CancelledError("the agent is closed");
  return devices_ ? *devices_ : devices_.emplace("towline-device");
}

void Runtime::check_process() const {
  if (control_.inherited()) {
    throw InvalidArgumentError(
        "this agent belongs to the parent process (make one after the fork)");
  }
}

void Runtime::stop() {
  // The order matters: backends post to the workers and the control thread when their jobs end, and
  // workers answer through the control thread.
  {
    const std::scoped_lock starting(starting_);
    const std::scoped_lock lock(mutex_);
    stopping_ = true;  // No backend is added from now on, so `backends_` needs no lock below.
  }
  dialers_.stop();
  acceptors_.stop();
  for (const auto& [name, backend] : backends_) backend->stop();
  workers_.stop();
  if (devices_) devices_->stop();
  control_.stop();
}

}  // namespace towline
